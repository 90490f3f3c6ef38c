//! The network shield.

use std::io::Read;
use std::net::{TcpListener, TcpStream, UdpSocket};

use fixtures::tool;

use super::*;
use crate::harness::{Network, Origin};

fn python(name: &str, code: &str) -> String {
    format!("[[member]]\nname = '{name}'\ncommand = ['/usr/bin/python3', '-c', '''{code}''']\n")
}

const ATTEMPTS: &str = r#"
import errno, os, select, socket, threading
declared, other = (("127.0.0.1", int(port)) for port in input().split())
def attempt(name, work):
    try: work(); print(name, "worked")
    except OSError as error: print(name, errno.errorcode.get(error.errno, "failed"))
def lent():
    it = socket.socket()
    assert it.connect_ex(("127.0.0.1", 7003)) == errno.ECONNREFUSED
    return it
def swapped():
    # Another thread changes the socket between the shield's look at it and the kernel's.
    both, it, done = [lent(), socket.socket(type=socket.SOCK_DGRAM)], socket.socket(), threading.Event()
    def swap():
        while not done.is_set(): [os.dup2(one.fileno(), it.fileno()) for one in both]
    threading.Thread(target=swap).start()
    for _ in range(3000): it.connect_ex(other)
    done.set()
def watched():
    it, watch = socket.socket(), select.epoll()
    it.setblocking(False); watch.register(it, select.EPOLLOUT | select.EPOLLET); it.connect_ex(declared)
    assert watch.poll(60) == [(it.fileno(), select.EPOLLOUT)]
    it.send(b"watched")
attempt("watched", watched)
attempt("undeclared", lambda: socket.create_connection(other))
attempt("remote", lambda: socket.create_connection(("10.0.2.1", other[1])))
attempt("name", lambda: socket.gethostbyname("undeclared.invalid"))
attempt("reconnect", lambda: lent().connect(other))
attempt("rebind", lambda: lent().bind(("127.0.0.1", 0)))
attempt("listen", lambda: lent().listen())
attempt("fast open", lambda: lent().sendto(b"x", socket.MSG_FASTOPEN, other))
attempt("swapped", swapped)
attempt("multipath", lambda: socket.socket(proto=262))
attempt("vsock", lambda: socket.socket(socket.AF_VSOCK))
attempt("raw", lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, 1))
attempt("udp", lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", other))
"#;

#[test]
fn a_program_reaches_what_it_declared_and_nothing_else_even_with_a_socket_that_it_was_lent() {
    let (Some(_network), Some(setup)) = (Network::new(&[]), stage()) else { return };
    let [declared, other] = [7001, 7002].map(|port| TcpListener::bind(("0.0.0.0", port)).unwrap());
    let datagrams = UdpSocket::bind("0.0.0.0:7002").unwrap();
    let _conclave = start(setup.write(
        "conclave.toml",
        python("app", ATTEMPTS) + "connect = ['127.0.0.1:7001', '127.0.0.1:7003']\n",
    ));
    let printed = type_in(&setup, &["app", "--state", "state"], "7001 7002\n").success();
    let expected = "watched worked\nundeclared ECONNREFUSED\nremote EACCES\nname failed\nreconnect EACCES\n\
                    rebind EACCES\nlisten EACCES\nfast open EPERM\nswapped worked\n\
                    multipath EPROTONOSUPPORT\nvsock EAFNOSUPPORT\nraw EPERM\nudp worked\n";
    assert_eq!(printed, expected);
    assert_eq!(std::io::read_to_string(declared.accept().unwrap().0).unwrap(), "watched");
    other.set_nonblocking(true).and(datagrams.set_nonblocking(true)).unwrap();
    assert!(other.accept().is_err() && datagrams.recv(&mut [0]).is_err());
}

const TELLER: &str = r#"
import socket, threading
def tell(listener):
    while True:
        it, (host, *_) = listener.accept()
        it.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + host.encode()); it.shutdown(socket.SHUT_WR)
        while it.recv(4096): pass
for port in (1, 80, 443):
    threading.Thread(target=tell, args=[socket.create_server(("", port))]).start()
"#;

#[test]
fn only_exposed_ports_are_reachable_and_a_program_learns_its_clients_address_with_or_without_a_relay()
 {
    let (Some(_network), Some(setup), Some(_)) = (Network::new(&[]), stage(), tool("curl")) else {
        return;
    };
    let expose = "expose = [{ port = 80 }, { port = 443, cert = 'site.crt', key = 'site.key' }]\n";
    let conclave = start(setup.write("conclave.toml", python("app", TELLER) + expose));
    for url in ["http://localhost", "https://localhost"] {
        let arguments =
            ["-sS4", "--noproxy", "*", "--cacert", "ca.pem", "--interface", "10.0.2.1", url];
        assert_eq!(run(setup.program("curl").args(arguments)).success(), "10.0.2.1");
    }
    assert!(TcpStream::connect("127.0.0.1:1").is_err());
    // What is passed through needs no process of Phoenix's.
    conclave.member("shield").freeze();
    let mut reply = String::new();
    TcpStream::connect("127.0.0.1:80").unwrap().read_to_string(&mut reply).unwrap();
    assert!(reply.ends_with("127.0.0.1"));
}

#[test]
fn tls_is_added_on_the_way_out_and_a_server_from_another_ca_gets_nothing() {
    let (Some(setup), Some(_)) = (stage(), tool("curl")) else { return };
    let ca = Ca::generate();
    setup.write("ca.pem", ca.pem()).write_leaf("client", &ca.issue(&["app"], KeyType::P256));
    let say = |x: &mut crate::harness::Exchange| x.reply(200, &[], "hello");
    let good = Origin::options()
        .mutual_tls(&ca.issue(&["localhost"], KeyType::P256), &ca.pem())
        .start(say);
    let forged =
        Origin::options().tls(&Ca::generate().issue(&["localhost"], KeyType::P256)).start(say);
    let [first, second] =
        [&good, &forged].map(|origin| origin.url().rsplit(':').next().unwrap().to_owned());
    let file = script(
        "app",
        &format!("curl -s http://localhost:{first} http://localhost:{second}; true"),
    ) + &format!(
        "connect = [{{ address = 'localhost:{first}', ca = 'ca.pem', cert = 'client.crt', key = 'client.key' }},\n\
             {{ address = 'localhost:{second}', ca = 'ca.pem' }}]\n"
    );
    assert_eq!(finish(&setup, &file, "app").success(), "hello");
    assert!(forged.requests().is_empty());
}

#[test]
fn a_link_between_conclaves_needs_the_same_owner_and_a_measurement_that_each_side_accepts() {
    let (Some(_network), Some(setup), Some(_)) = (Network::new(&[]), stage(), tool("curl")) else {
        return;
    };
    let client = |more: &str| {
        script("app", "curl -s http://localhost:7443")
            + "connect = { address = 'localhost:7443', attested = 'server.policy' }\n"
            + more
    };
    let server = python("server", TELLER)
        + "expose = { port = 443, listen = '127.0.0.1:7443', attested = 'client.policy' }\n";
    setup.write("server.toml", server).write("conclave.toml", client(""));
    let policy =
        |file, state| setup.run(&["run", file, "--print-policy", "--state", state]).success();
    let servers = policy("server.toml", "server");
    run(setup.program("sh").args(["-c", "mkdir state && cp -a server/owner state/"])).success();
    let clients = policy("conclave.toml", "state") + &policy("conclave.toml", "stranger");
    setup.write("server.policy", &servers).write("client.policy", &clients);
    let _server =
        ready(Phoenix::spawn(&setup, setup.command(&["run", "server.toml", "--state", "server"])));
    assert_eq!(finish(&setup, &client(""), "app").success(), "127.0.0.1");

    let refusal = |file: String, state| {
        let ran =
            setup.write("conclave.toml", file).run(&["run", "conclave.toml", "--state", state]);
        assert_ne!(ran.code, Some(0));
        ran.stderr
    };
    assert_contains(&refusal(client(""), "stranger"), "another owner");
    assert_contains(&refusal(client("files = 'ca.pem'"), "state"), "the peer refused us");
    setup.write("server.policy", clients);
    assert_contains(&refusal(client(""), "state"), "cannot reach localhost:7443");
}
