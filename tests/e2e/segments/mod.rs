//! `phoenix memserver`, with programs in C and Rust that share segments through it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use segment::{Error, Form, Options, Segment};

use crate::harness::{Library, Phoenix, Setup, run};

pub(crate) fn memserver(setup: &Setup, flags: &[&str]) -> Phoenix {
    let command = setup.command(&[&["memserver", "--state", "state"], flags].concat());
    let memserver = Phoenix::spawn(setup, command);
    memserver.line_after("phoenix: ready on ");
    memserver
}

fn open(setup: &Setup, form: Form, size: usize) -> Result<Segment, Error> {
    let options = Options::new(setup.state().join(segment::SOCKET), form.to_string(), size);
    Segment::open(Options { form, ..options })
}

#[test]
fn a_forking_server_shares_its_table_through_each_form() {
    let setup = Setup::new();
    let Some(library) = Library::install(&setup) else { return };
    let (table, _memserver) = (library.compile("examples/table.c", &[]), memserver(&setup, &[]));
    for form in Form::ALL {
        let mut command = setup.program(&table);
        command.args(["state", &form.to_string(), "0"]);
        let server = Phoenix::spawn(&setup, command);
        let address = server.line_after("table: ready on ");
        let ask = |lines: &str| {
            let (mut stream, mut answer) = (TcpStream::connect(&address).unwrap(), String::new());
            stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            stream.write_all(lines.as_bytes()).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
            stream.read_to_string(&mut answer).unwrap();
            answer
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| ask(&"add apple\nadd pear\nadd apple\n".repeat(20)));
            }
        });
        assert_eq!(ask("add pear\r\n"), "81\n", "{form}");
        let listed = ask("list\nadd apple\n");
        let mut lines: Vec<_> = listed.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, ["", "161", "apple 160", "pear 81"], "{form}");
    }
}

#[test]
fn processes_that_fork_and_die_leave_the_lock_free_and_the_state_whole() {
    let setup = Setup::new();
    let Some(library) = Library::install(&setup) else { return };
    let program = library.compile("tests/e2e/segments/processes.c", &[]);
    let _memserver = memserver(&setup, &[]);
    for form in Form::ALL {
        run(setup.program(&program).args(["state", &form.to_string()])).success();
    }
}

#[test]
fn handles_fail_when_the_memserver_dies_and_new_ones_work_once_it_is_restarted() {
    let setup = Setup::new();
    let mut phoenix = memserver(&setup, &[]);
    let mut handles = Form::ALL.map(|form| [(); 2].map(|()| open(&setup, form, 1).unwrap()));
    let member = phoenix.member("memserver");
    assert_eq!(member.status("NoNewPrivs"), 1);
    thread::scope(|scope| {
        for [holder, waiter] in &mut handles {
            holder.lock().unwrap().keep();
            scope.spawn(|| assert!(matches!(waiter.lock(), Err(Error::Lost))));
        }
        member.signal(Signal::KILL);
    });
    // A connection that is made while the member is still dying may go to it.
    for form in Form::ALL {
        let mut segment = fixtures::eventually("the restart", || open(&setup, form, 2).ok());
        segment.lock().unwrap().unlock().unwrap();
    }
    phoenix.stop();
    assert!(!setup.state().join(segment::SOCKET).exists());
    assert!(matches!(open(&setup, Form::Crypt, 1), Err(Error::Unreachable { .. })));
}

#[test]
fn it_keeps_to_its_memory_and_to_one_state_folder() {
    let setup = Setup::new();
    let _memserver = memserver(&setup, &["--memory", "1MiB"]);
    let _all = open(&setup, Form::Crypt, 1 << 20).unwrap();
    let refusal = open(&setup, Form::Vericrypt, 1).unwrap_err().to_string();
    assert_eq!(refusal, "the memserver's segments would exceed 1MiB; raise its --memory");
    let second = setup.run(&["memserver", "--state", "state"]).failure(1);
    assert!(second.contains("another phoenix is using it"), "{second}");
}

#[test]
fn only_the_users_that_it_names_get_in() {
    if !fixtures::root("run as another user") {
        return;
    }
    let setup = Setup::new().user(65534);
    let mut closed = memserver(&setup, &[]);
    let refusal = open(&setup, Form::Crypt, 1).unwrap_err().to_string();
    assert_eq!(refusal, "user 0 may not use this memserver; start it with --user 0");
    closed.stop();
    let _open = memserver(&setup, &["--user", "root"]);
    open(&setup, Form::Crypt, 1).unwrap();
}
