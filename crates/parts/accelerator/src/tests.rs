//! What only a test inside the driver's process can do to the device. `tests/e2e/accelerator.rs`
//! has the rest.

use std::sync::Arc;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use channel::{Client, LocalStream};
use cryptoki::object::{Attribute, AttributeType};
use fixtures::{Ca, KeyType};
use rustls::SignatureScheme;
use secret::{Certificate, Secret};

use crate::calls::{DEADLINE, FRAME_LIMIT, Method, Sign};
use crate::wrap::wrap;
use crate::{Device, Driver, Settings, Token};

/// SoftHSM finds its tokens through the environment, so the test runs itself again with that set.
#[test]
fn a_key_cannot_be_read_from_the_device_and_goes_back_in_when_it_is_dropped() {
    if std::env::var_os("PHOENIX_TEST_TOKEN").is_some() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        return runtime.unwrap().block_on(with_a_token());
    }
    let folder = tempfile::tempdir().unwrap();
    let Some(hsm) = fixtures::SoftHsm::new(folder.path()) else { return };
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.arg("a_key_cannot_be_read").env("SOFTHSM2_CONF", hsm.config);
    let output = again.env("PHOENIX_TEST_TOKEN", "1").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

async fn with_a_token() {
    let settings = Settings::new(fixtures::SoftHsm::MODULE.into(), None, None);
    let token = Token::open(&settings, Some(&Secret::new(fixtures::SoftHsm::PIN.into()))).unwrap();
    let (pin, _) = token.ensure_identity().unwrap();
    let driver = Driver::new(token, &settings).unwrap();
    let link = |driver: Arc<Driver>| {
        let (near, far) = LocalStream::pair().unwrap();
        tokio::spawn(async move { driver.serve(far).await });
        near
    };
    let serving = driver.clone();
    let device = Device::new(move || std::future::ready(Ok::<_, String>(link(serving.clone()))));
    let leaf = Ca::generate().issue(&["a.test"], KeyType::P256);
    let der = Secret::new(leaf.key.secret_der().to_vec());
    let key = device.check(pin).await.unwrap().wrap(&der).unwrap();
    let certificate = Certificate::from_der(&leaf.cert).unwrap();
    let point = point_of(&certificate);
    let sign = async || {
        let signature = key.sign(SignatureScheme::ECDSA_NISTP256_SHA256, b"text").await.unwrap();
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, point).verify(b"text", &signature).unwrap();
        let loaded = driver.loaded.lock();
        assert_eq!(loaded.len(), 1);
        loaded.values().next().unwrap().handle
    };

    let (first, session) = (sign().await, driver.token.session().unwrap());
    assert_eq!(sign().await, first);
    let asked = [AttributeType::Value, AttributeType::Extractable];
    assert_eq!(session.get_attributes(first, &asked).unwrap(), [Attribute::Extractable(false)]);
    assert!(session.update_attributes(first, &[Attribute::Extractable(true)]).is_err());

    driver.token.destroy(first);
    let second = sign().await;
    assert_ne!(second, first);
    drop(key);
    let is_gone = async {
        while session.get_attributes(second, &asked).is_ok() {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(fixtures::PATIENCE, is_gone).await.unwrap();

    // As a device that lacks RFC 5649 would have it.
    let point = driver.token.identity().unwrap().point;
    let mut wrapped = wrap(&point, der.expose()).unwrap();
    wrapped.padded.clear();
    let call = Sign { key: wrapped.into(), method: Method::Ecdsa, digest: vec![1; 32].into() };
    Client::new(link(driver.clone()), FRAME_LIMIT).call(&call, 6 * DEADLINE).await.unwrap();

    // A device that shows a pinned public key which is not its own.
    let mut wrapped = wrap(point_of(&certificate), der.expose()).unwrap();
    wrapped.device = pin;
    let call = Sign { key: wrapped.into(), ..call };
    let refused = Client::new(link(driver), FRAME_LIMIT).call(&call, 6 * DEADLINE).await;
    assert!(refused.unwrap_err().to_string().contains("UnwrapKey"));
}

fn point_of(certificate: &Certificate) -> &[u8] {
    certificate.public_key().last_chunk::<65>().unwrap()
}

#[test]
fn a_confined_thread_reads_all_but_the_hidden_folder() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    std::fs::create_dir(path("state")).unwrap();
    std::os::unix::fs::symlink(path("state"), path("link")).unwrap();
    ["state/key", "beside"].iter().for_each(|name| std::fs::write(path(name), "").unwrap());
    let read = || {
        let readable = |name| std::fs::read(path(name)).is_ok();
        let is_confined = crate::confine(&[path("link")]).unwrap();
        is_confined.then(|| ["beside", "state/key", "link/key"].map(readable))
    };
    match std::thread::scope(|scope| scope.spawn(read).join().unwrap()) {
        Some(readable) => assert_eq!(readable, [true, false, false]),
        None => fixtures::skip("the kernel has no Landlock"),
    }
}

#[test]
fn the_pin_is_the_first_line_however_its_file_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let settings = Settings::new("m.so".into(), None, Some(folder.path().join("pin")));
    let read = |bytes: &[u8]| {
        std::fs::write(folder.path().join("pin"), bytes).unwrap();
        settings.read_pin().map(|pin| pin.unwrap().expose().to_vec())
    };
    for file in [&b"1 2"[..], b"1 2 \n", b"\xef\xbb\xbf1 2\r\n\r\n", b"\xff\xfe1\0 \x002\0\n\0"] {
        assert_eq!(read(file).unwrap(), b"1 2");
    }
    assert!(read(b"\n").unwrap_err().to_string().ends_with("the file is empty"));
}
