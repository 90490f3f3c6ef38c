//! The test plays a load balancer, so that it can be many clients.

use std::io::{self, Write};
use std::net::TcpStream;
use std::time::Duration;

use fixtures::eventually;
use http::Request;

use super::client::http2;
use super::{CA, Client, Rig};

fn rig(limits: &str) -> Rig {
    let rig = Rig::with(&format!("proxy_protocol = '127.0.0.1'\nlimits = {{ {limits} }}"));
    rig.publish("b", &["b.test"], |_| {});
    rig
}

fn visit(rig: &Rig, client: u8, name: &str) -> io::Result<Client> {
    let mut socket = TcpStream::connect(rig.address)?;
    socket.write_all(format!("PROXY TCP4 192.0.2.{client} 192.0.2.0 1 443\r\n").as_bytes())?;
    Client::over(socket, name, CA.client_config().into())
}

#[test]
fn a_client_has_only_so_many_connections_unless_it_is_exempt() {
    let rig = rig("client_connections = 2, exempt = '192.0.2.9'");
    let connect = |client| visit(&rig, client, "a.test");
    let held = [1, 1, 1, 2, 9, 9, 9].map(connect);
    assert_eq!(held.each_ref().map(Result::is_ok), [true, true, false, true, true, true, true]);
    assert_eq!(rig.metric("limited_total", "\"client_connections\""), 1.0);
    drop(held);
    eventually("room", || connect(1).ok());
}

#[test]
fn a_site_leaves_a_quarter_of_the_connections_to_others_and_sheds_its_own_idle_ones() {
    let rig = rig("connections = 8");
    let mut held = [1, 2, 3, 4, 5, 6].map(|client| visit(&rig, client, "a.test").unwrap());
    let mut other = visit(&rig, 7, "b.test").unwrap();
    held[1..].iter_mut().enumerate().for_each(|(n, busy)| {
        busy.ask(&format!("GET /held?{n}"), "");
    });
    assert!(visit(&rig, 7, "a.test").is_err());
    eventually("room", || visit(&rig, 7, "a.test").ok());
    assert_eq!((held[0].await_close(), other.get("/").status), (0, 200));
}

#[test]
fn handshakes_over_a_rate_cost_no_signature() {
    let rig = rig("client_handshakes = 1, site_handshakes = 2");
    let admitted = |client, name| (0..8).filter(|_| visit(&rig, client, name).is_ok()).count();
    assert_eq!([admitted(1, "a.test"), admitted(2, "a.test")], [5, 5]);
    assert_eq!([admitted(3, "a.test"), admitted(4, "b.test")], [0, 5]);
    assert_eq!(rig.keyserver.signatures(), 15);
    (rig.advance)(Duration::from_secs(1));
    assert_eq!(admitted(1, "a.test"), 1);
}

#[test]
fn requests_over_a_rate_get_429() {
    let rig = rig("client_requests = 1, site_requests = 2");
    let served = |client, name| {
        let mut client = visit(&rig, client, name).unwrap();
        let statuses: Vec<_> = (0..8).map(|_| client.get("/bytes/1").status).collect();
        assert_eq!(statuses[7], 429);
        statuses.into_iter().filter(|&status| status == 200).count()
    };
    assert_eq!(
        [served(1, "a.test"), served(2, "a.test"), served(3, "a.test"), served(4, "b.test")],
        [5, 5, 0, 5]
    );
}

#[test]
fn a_stuck_origin_gathers_only_so_many_requests_and_hits_go_on() {
    let rig = rig("client_waiting = 1, site_waiting = 2, waiting = 3");
    let get = |client, name, path| visit(&rig, client, name).unwrap().get(path).status;
    let hold = |client, name| {
        let (before, mut held) = (rig.origin.requests(), visit(&rig, client, name).unwrap());
        held.ask(&format!("GET /held?{client}"), "");
        rig.origin.await_requests(before + 1);
        held
    };
    assert_eq!(get(1, "a.test", "/bytes/1"), 200);
    let mut held = vec![hold(1, "a.test")];
    assert_eq!(get(1, "b.test", "/echo"), 429);
    held.push(hold(2, "a.test"));
    assert_eq!([get(9, "a.test", "/echo"), get(9, "b.test", "/echo")], [503, 200]);
    held.push(hold(3, "b.test"));
    assert_eq!([get(9, "b.test", "/echo"), get(1, "a.test", "/bytes/1")], [503, 200]);

    rig.origin.release();
    assert!(held.iter_mut().all(|client| client.reply().status == 200));
    assert_eq!((get(1, "a.test", "/echo"), rig.metric("waiting_requests", "")), (200, 0.0));
}

#[test]
fn a_visitor_who_keeps_cancelling_requests_is_cut_off() {
    let rig = Rig::with("limits.streams = 2");
    let cancelled = rig.block_on(async {
        let sender = http2(&rig, "a.test").await;
        let mut cancelled = 0;
        while let Ok(mut sender) = sender.clone().ready().await {
            let request = Request::post("https://a.test/held").body(()).unwrap();
            let Ok((mut response, mut stream)) = sender.send_request(request, true) else { break };
            while rig.origin.requests() == cancelled {
                if tokio::time::timeout(Duration::from_millis(1), &mut response).await.is_ok() {
                    return cancelled;
                }
            }
            stream.send_reset(h2::Reason::CANCEL);
            cancelled += 1;
        }
        cancelled
    });
    assert!(cancelled > 8 && rig.metric("limited_total", "resets") == 1.0, "{cancelled}");
}
