//! Promise 8: what the operator sees of a fleet.

use fixtures::eventually;

use crate::harness::{
    Fleet, Haystack, Http, Origin, Request, admin, assert_contains, canary, files_under, run,
};

#[test]
fn each_replicas_page_counts_all_traffic_and_the_operator_sees_nothing_else_of_it() {
    let (mut fleet, secret) = (Fleet::new(2, 2), canary());
    let Some(_etcd) = fleet.start_etcd(1) else { return };
    let page = secret.clone();
    let origin = Origin::start(move |x| match x.request.target() {
        "/broken" => x.reply(503, &[], &page),
        _ => x.reply(200, &["cache-control: max-age=600"], &page),
    });
    let replicas = [0, 1].map(|n| fleet.provisioner(n));
    replicas.iter().for_each(|replica| fleet.await_healthy(replica));
    let token = fleet.token();
    let edges = [0, 1].map(|n| fleet.edge(n, &token, "cache.disk = '8MiB'"));
    fleet.admit("ann", "a.test");
    let lines = format!("name = '<h1>{secret}</h1>'\naccess_log = true");
    fleet.write_site("ann", "a.test", &origin, &secret, &lines);
    fleet.insist("ann", "site push ann.toml");

    let (path, mut hits) = (format!("/{secret}"), 0);
    for edge in &edges {
        let visitor = fleet.visitor(edge, "a.test");
        let mut visitor = eventually("the site", || visitor.try_connect(Http::H2).ok());
        for _ in 0..4 {
            hits += usize::from(visitor.send(Request::get(&path).header("x-id", &secret)).is_hit());
        }
        assert_eq!(visitor.get("/broken").status(), 503);
    }
    let row = format!("<td>a.test<td>10<td>{}%<td>2<td>", hits * 10);
    let is_whole = |page: &String| page.contains(&row) && page.matches("<td>serving").count() == 2;
    let pages = replicas
        .each_ref()
        .map(|replica| eventually("the traffic", || Some(admin(replica, "/")).filter(is_whole)));
    let status = fleet.json("operator", "fleet status");
    assert_eq!(status["sites"][0]["traffic"]["requests"], 10);

    if let Some(mut chromium) = fleet.setup.chromium() {
        let url = format!("http://{}/", replicas[0].line_after("phoenix: admin on "));
        let shown = run(chromium.arg(url)).success();
        assert_contains(&shown, "<h2>Traffic (1)</h2><table><tbody><tr><th>Domains</th>");
        assert_eq!(shown.matches("<h1>").count(), 1);
    }
    eventually("the owner's log", || {
        fleet.run("ann", "site logs a.test").stdout.contains(&path).then_some(())
    });
    let mut seen = [status.to_string(), fleet.run("operator", "fleet status").success()].concat();
    seen.extend(pages.into_iter().chain(edges.iter().map(|edge| admin(edge, "/metrics"))));
    seen.extend(replicas.iter().chain(&edges).map(|server| server.stdout() + &server.stderr()));
    assert!(!seen.contains(&secret) && !seen.contains(&origin.url()), "{seen}");
    let hosts = ["provisioner0", "provisioner1", "edge0", "edge1"];
    let files = hosts.into_iter().flat_map(|host| files_under(&fleet.setup.path(host)));
    assert!(!Haystack::files(files).holds(&secret));
    for command in ["logs a.test", "status a.test", "purge a.test --all"] {
        fleet.run("operator", &format!("site {command}")).failure(1);
    }
}
