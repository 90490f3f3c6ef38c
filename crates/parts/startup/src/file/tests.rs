//! Files as owners write them, and the mistakes that they make.

use secret::Key;

use super::*;
use crate::{Startup, Wrapping};

#[derive(Deserialize)]
struct Tables {
    member: Vec<MemberTable>,
    #[serde(default)]
    volume: Vec<VolumeTable>,
}

/// `lines` begin on line 4.
fn read(lines: &str, is_shipped: bool) -> Result<Startup, ConfigError> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("pass"), "\u{feff}open sesame\r\n").unwrap();
    let text = format!("[[member]]\nname = 'db'\ncommand = ['sh']\n{lines}");
    let file = ConfigFile::new(&folder.path().join("conclave.toml"), text.as_bytes());
    let Tables { member, volume } = file.parse()?;
    Description::new(file, None, member, volume)?.startup(&Key::generate(), is_shipped)
}

fn volume(name: &str, path: &str, protection: &str) -> String {
    format!("\n[[volume]]\nname = '{name}'\npath = '{path}'\nprotection = '{protection}'")
}

#[test]
fn a_secret_is_a_file_as_it_was_saved_or_a_variable_without_its_line_end() {
    let lines = "secrets = ['pass', { file = 'pass', env = 'PASS' }]\nuser = 33\n\
                 connect = ['DB.example.com:5432', { address = '[::ffff:10.0.0.1]:443', tls = true }]";
    let startup = Startup::decode(read(lines, false).unwrap().encode().expose()).unwrap();
    let program = &startup.plan.programs[0];
    assert_eq!(program.env["PASS"], "open sesame");
    assert_eq!(program.secrets[0].content.expose(), "\u{feff}open sesame\r\n".as_bytes());
    assert_eq!(program.user.as_deref(), Some("33"));
    let [db, api] = &program.connect[..] else { panic!() };
    assert!(db.host == "db.example.com" && matches!(db.wrapping, Wrapping::Passed));
    assert!(api.host == "10.0.0.1" && matches!(api.wrapping, Wrapping::Tls(_)));
    assert!(!format!("{startup:?}").contains("sesame"));
}

#[test]
fn a_mistake_is_refused_with_its_line_and_cause() {
    let data = |path, protection| format!("volumes = 'data'{}", volume("data", path, protection));
    for (lines, line, cause) in [
        ("volumes = ['data']".into(), 4, "no [[volume]] is named data"),
        ("volume = 'x'".into(), 4, "did you mean `volumes`"),
        ("expose = [{ port = 1 }, { port = 1 }]".into(), 4, "exposed once"),
        ("expose = { port = 1, client_ca = 'pass' }".into(), 4, "need a `cert`"),
        ("expose = { port = 1, cert = 'gone' }".into(), 4, "gone: cannot read it"),
        ("connect = 'example.com'".into(), 4, "is not a HOST:PORT"),
        ("connect = \"a b\\nevil:80\"".into(), 4, "is not a HOST:PORT"),
        ("env = { 'A=B' = 'c' }".into(), 4, "no `=`"),
        ("secrets = ['pass', './pass']".into(), 4, "two secrets are named pass"),
        ("[[member]]\nname = 'db'\ncommand = ['sh']".into(), 5, "another member is named db"),
        ("[[member]]\nname = '../db'\ncommand = ['sh']".into(), 5, "a name has 1 to 64"),
        ("[[member]]\nname = 'b'\ncommand = []".into(), 6, "`command` is a program"),
        (data("data", "crypt"), 7, "starts with /"),
        (data("/", "plain"), 7, "the shield needs /proc"),
        (data("/run", "plain"), 7, "the shield needs /run/secrets"),
        (data("/data", "authenticated"), 7, "needs `from`"),
        (volume("data", "/data", "crypt"), 7, "no member has \"data\""),
    ] {
        let error = read(&lines, false).unwrap_err();
        assert!(error.line == Some(line) && error.cause.contains(cause), "{lines}: {error}");
    }
}

#[test]
fn what_is_pushed_sees_only_measured_files_and_has_nothing_protected_inside_a_plain_volume() {
    let sees = |is_shipped| read("", is_shipped).unwrap().plan.programs[0].sees_machine;
    assert!(sees(false) && !sees(true));
    let nested = |outer, inner| {
        let lines = format!(
            "volumes = ['a', 'b']{}{}",
            volume("a", "/a", outer),
            volume("b", "/a/b", inner)
        );
        read(&lines, true)
    };
    assert!(nested("vericrypt", "plain").is_ok());
    assert!(nested("plain", "vericrypt").unwrap_err().cause.contains("the host could replace"));
}
