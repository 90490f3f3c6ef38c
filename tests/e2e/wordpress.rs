//! `examples/wordpress`, as it is but for the addresses of its origins and of the office.

use serde_json::{Value, json};

use crate::harness::{Connection, Http, Origin, Phoenix, Request, Setup, assert_contains};

const EXAMPLE: &str = include_str!("../../examples/wordpress/phoenix.toml");
const OFFICE: &str = "192.0.2.0/24";

struct Shop {
    phoenix: Phoenix,
    wordpress: Origin,
    api: Origin,
}

fn setup() -> Setup {
    let setup = Setup::new();
    setup.write("closed.html", include_str!("../../examples/wordpress/closed.html"));
    setup.write("closed.json", include_str!("../../examples/wordpress/closed.json"));
    setup
}

impl Shop {
    fn open(office: &str) -> Self {
        // Like WordPress, it gives no lifetime, and its pages depend on the visitor's cookies.
        let wordpress = Origin::start(|x| {
            let status = if x.request.target() == "/broken/" { 500 } else { 200 };
            let cookie = x.request.header("cookie").unwrap_or("nobody");
            let page = format!("for {cookie}, {} bytes{:300}", x.request.body.len(), "");
            x.reply(status, &["content-type: text/html", "x-powered-by: PHP"], page);
        });
        let api = Origin::saying("api");
        let sites = EXAMPLE[EXAMPLE.find("[[site]]").unwrap()..]
            .replace("https://wordpress.example", &wordpress.url())
            .replace("https://api.example", &api.url())
            .replace(OFFICE, office);
        Self { phoenix: setup().up(&sites), wordpress, api }
    }

    fn visitor(&self) -> Connection {
        self.phoenix.visitor("shop.example").connect(Http::H2)
    }
}

#[test]
fn pages_are_shared_until_a_visitor_signs_in_or_has_a_cart() {
    let shop = Shop::open(OFFICE);
    let mut visitor = shop.visitor();
    assert!(!visitor.get("/hats/?utm_source=a").is_hit());
    for cookie in ["wordpress_logged_in_5c0=ann", "woocommerce_items_in_cart=1"] {
        let own = visitor.send(Request::get("/hats/").header("cookie", cookie));
        assert_contains(&own.ok(), cookie);
        let style = visitor.send(Request::get("/wp-content/style.css").header("cookie", cookie));
        assert_eq!(
            (style.is_hit(), style.ok().contains("nobody")),
            (cookie.starts_with("woo"), true)
        );
    }
    let shared = visitor.get("/hats/");
    assert!(
        shared.is_hit()
            && shared.ok().contains("nobody")
            && shared.header("x-powered-by").is_none()
    );
    for path in ["/cart/", "/checkout", "/hats/?add-to-cart=7", "/wp-login.php"] {
        assert!(!visitor.get(path).is_hit() && !visitor.get(path).is_hit(), "{path}");
    }
    let small = visitor.send(Request::get("/hats/").header("accept-encoding", "gzip, br"));
    assert_eq!(small.header("content-encoding"), Some("br"));
}

#[test]
fn a_stranger_gets_the_api_and_the_shop_but_not_its_administration() {
    let shop = Shop::open(OFFICE);
    let mut visitor = shop.visitor();
    for path in ["/wp-admin", "/wp-admin/users.php", "//wp-%61dmin/", "/xmlrpc.php"] {
        assert_eq!(visitor.get(path).status(), 403, "{path}");
    }
    assert_eq!(visitor.get("/wp-admin/admin-ajax.php/../users.php").status(), 400);
    assert_eq!(visitor.get("/api/stock").ok(), "api");
    assert_eq!((shop.api.requests().len(), shop.wordpress.requests().len()), (1, 0));

    assert_eq!(visitor.get("/wp-admin/admin-ajax.php").status(), 200);
    assert_contains(&visitor.get("/broken/").text(), "closed for a moment");
    let moved = visitor.send(Request::get("/hats/?a=1").host("www.shop.example"));
    assert_eq!(
        (moved.status(), moved.header("location")),
        (301, Some("https://shop.example/hats/?a=1"))
    );
    let guesses = [(); 11].map(|()| visitor.send(Request::post("/wp-login.php", "pwd=1")).status());
    assert_eq!(guesses[9..], [200, 429]);
}

#[test]
fn the_office_can_upload_100_mib_where_media_goes_and_nowhere_else() {
    const SIZE: usize = 100 << 20;
    let shop = Shop::open("127.0.0.0/8");
    let reply = shop.visitor().send(Request::post("/wp-admin/async-upload.php", vec![0; SIZE]));
    assert_contains(&reply.ok(), &format!("{SIZE} bytes"));
    let mut wire = shop.phoenix.visitor("shop.example").wire(Http::H1);
    wire.send(format!(
        "POST /contact/ HTTP/1.1\r\nHost: shop.example\r\nContent-Length: {SIZE}\r\n\r\n"
    ));
    assert_eq!(wire.response().status(), 413);
}

#[test]
fn explain_says_what_the_unchanged_example_does() {
    let setup = setup();
    setup.write("shop.toml", EXAMPLE);
    let explain = |path: &str, more: &[&str]| -> Value {
        let url = format!("https://shop.example{path}");
        let arguments =
            [&["site", "explain", "--json", "--file", "shop.toml", &url], more].concat();
        serde_json::from_str(&setup.run(&arguments).success()).unwrap()
    };
    assert_eq!(explain("/wp-admin/", &["--client", "198.51.100.1"])["status"], 403);
    assert_eq!(explain("/wp-admin/", &["--client", "192.0.2.1"])["max_body"], "101MiB");
    assert_eq!(explain("/", &[])["cache"], "default_ttl");
    assert_eq!(explain("/", &["--cookie", "woocommerce_cart_hash=1"])["cache"], "bypass");
    assert_eq!(explain("/api/stock", &[])["origins"], json!(["https://api.example"]));
}
