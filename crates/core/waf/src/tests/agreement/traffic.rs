//! Ordinary requests, and the writing of names and values into each kind of body.

use crate::tests::{Dice, Exchange};

const NAMES: &str = "name¦email¦comment¦page¦sort¦user[city]¦tags[]¦title¦amount¦return_to";
const VALUES: &str = "42¦19.99¦true¦¦price_desc¦2024-03-01T10:00:00Z¦anna@mail.example¦O'Brien & Sons¦\
    https://shop.example/cart?step=2¦Please select a size, and order 2 or 3 (not more).¦\
    Grüße aus Köln¦¿Dónde está mi pedido?¦L'été, c'est « parfait » !¦Спасибо за быструю доставку¦\
    注文を変更したいです¦谢谢，我很喜欢¦شكرا على الخدمة¦धन्यवाद¦Καλημέρα¦잘 받았습니다 👍¦\
    first line\r\nsecond line¦50% off; today only¦<b>new</b>¦C:\\Users\\anna\\photo.jpg¦\
    550e8400-e29b-41d4-a716-446655440000¦eyJhbGciOiJub25lIn0.eyJpZCI6N30.c2ln";
const AGENTS: &str = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0¦\
    Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/126.0.0.0 Safari/537.36¦\
    okhttp/4.12.0¦curl/8.5.0";
/// Headers that are legal HTTP, but that protocol rules have a view on.
const ODD_HEADERS: &str = "Range:bytes=20-10¦Range:bytes=0-1,2-3,4-5,6-7,8-9,10-11,12-13¦Accept:¦User-Agent:¦Host:¦\
    Host:192.0.2.1¦Content-Length:5¦Content-Length:five¦Transfer-Encoding:chunked¦Proxy:a¦Accept-Charset:utf-8¦\
    Cache-Control:odd¦Accept-Encoding:odd¦Content-Type:text/plain; charset=ibm037¦Content-Type:odd¦\
    Cookie:$Version=1¦Sec-Fetch-User:yes¦Request-Range:bytes=0-1¦x-up-devcap-post-charset:a¦\
    Referer:https://other.example/¦Referer:https://other.example/a?b=/bin/l's -l";
const BOUNDARY: &str = "----FormPart7MA4YWxk";

type Pair = (Vec<u8>, Vec<u8>);
/// The field's name, the file's name, and a further header line.
type Upload = (Vec<u8>, Vec<u8>, Option<Vec<u8>>);

#[derive(Clone, Copy, PartialEq)]
enum Body {
    None,
    Form,
    Json,
    Multipart,
    Xml,
    Raw(&'static str),
}

pub(super) struct Draft {
    pub(super) exchange: Exchange,
    pub(super) method: Option<Vec<u8>>,
    pub(super) path: Vec<u8>,
    pub(super) query: Vec<Pair>,
    pub(super) cookies: Vec<Pair>,
    body: Body,
    fields: Vec<Pair>,
    files: Vec<Upload>,
    removed: Vec<Vec<u8>>,
}

impl Draft {
    pub(super) fn ordinary(dice: &mut Dice) -> Self {
        let mut exchange = Exchange::get("/").with("User-Agent", dice.word(AGENTS)).with(
            "Accept",
            dice.word("*/*¦application/json¦text/html,application/xhtml+xml;q=0.9,*/*;q=0.8"),
        );
        exchange.response = format!("<html><p>{}</p></html>", dice.word(VALUES)).into();
        exchange.version = dice.word("1.1¦1.1¦2.0");
        let body = *dice.pick(&[
            Body::None,
            Body::None,
            Body::None,
            Body::Form,
            Body::Json,
            Body::Multipart,
            Body::Xml,
        ]);
        let mut pairs = |most: usize, names: &str| -> Vec<Pair> {
            (0..dice.below(most + 1))
                .map(|_| (dice.word(names).into(), dice.word(VALUES).into()))
                .collect()
        };
        let (query, fields) = (pairs(1, NAMES), pairs(2, NAMES));
        let cookies = pairs(1, "session¦lang¦_ga")
            .into_iter()
            .map(|(name, value)| (name, percent_encoded(&value, b"-._")))
            .collect();
        let path = dice
            .word("/¦/products/17¦/api/v2/orders¦/blog/caf%C3%A9¦/static/app.min.js¦/report.pdf")
            .into();
        let mut draft = Self {
            exchange,
            method: None,
            path,
            query,
            cookies,
            body,
            fields,
            files: Vec::new(),
            removed: Vec::new(),
        };
        if body == Body::Multipart {
            draft.add_file(
                b"upload".into(),
                dice.word("photo.jpg¦Lebenslauf März.pdf¦報告.txt").into(),
                None,
            );
        }
        draft
    }

    pub(super) fn bend(&mut self, dice: &mut Dice) {
        for _ in 0..=dice.below(2) {
            match dice.below(16) {
                0 => self.remove_header(
                    dice.word("host¦accept¦user-agent¦content-type¦content-length").as_bytes(),
                ),
                1 => self
                    .remove_header(dice.word("content-type¦content-length¦user-agent").as_bytes()),
                2 => self.method = Some(dice.word("GET¦POST¦PUT¦TRACE¦get¦G(T").into()),
                3 => self.exchange.version = dice.word("1.0¦0.9¦4.0"),
                4 => {
                    self.path = dice
                        .word("/db.bak¦/a%zz¦/a#b¦/%c0%af¦/?_method=delete¦/?a=1&a=2¦/?a=%u0041&&b")
                        .into()
                }
                5 => self.query.extend((0..13).map(|n| (format!("p{n}").into(), vec![b'v'; 40]))),
                6 => self.query.push((vec![b'n'; 70], vec![b'v'; 210])),
                7 => self.set_raw_body(
                    dice.word("application/json¦text/xml¦application/x-www-form-urlencoded"),
                    dice.word("{\"a\":¦<a>¦a=%zz").into(),
                ),
                8 => (0..9)
                    .for_each(|n| self.add_file(format!("f{n}").into(), b"a.txt".into(), None)),
                9 => {
                    self.body = Body::Multipart;
                    self.fields.push((b"_charset_".into(), b"ibm037".into()));
                }
                10 => self.add_file(
                    b"f".into(),
                    b"a.txt".into(),
                    Some(b"Content-Type: text/plain; charset=ibm037".into()),
                ),
                _ => {
                    let (name, value) = dice.word(ODD_HEADERS).split_once(':').unwrap();
                    self.set_header(name.as_bytes(), value.as_bytes());
                }
            }
        }
    }

    /// A server would refuse control bytes and trim white space before any firewall saw them.
    pub(super) fn set_header(&mut self, name: &[u8], value: &[u8]) {
        self.exchange.headers.retain(|(other, _)| !other.eq_ignore_ascii_case(name));
        self.exchange
            .headers
            .push((percent_encoded(name, b"-_.%"), without_controls(value).trim_ascii().into()));
    }

    pub(super) fn remove_header(&mut self, name: &[u8]) {
        self.removed.push(name.into());
    }

    pub(super) fn add_field(&mut self, pair: Pair, dice: &mut Dice) {
        self.body = *dice.pick(&[Body::Form, Body::Json, Body::Multipart]);
        self.fields.push(pair);
    }

    pub(super) fn add_file(&mut self, field: Vec<u8>, name: Vec<u8>, header: Option<Vec<u8>>) {
        self.body = Body::Multipart;
        self.files.push((field, name, header));
    }

    pub(super) fn add_xml(&mut self, attribute: &[u8], text: &[u8]) {
        (self.body, self.fields) = (Body::Xml, vec![(attribute.into(), text.into())]);
    }

    pub(super) fn set_raw_body(&mut self, content_type: &'static str, body: Vec<u8>) {
        (self.body, self.exchange.body) = (Body::Raw(content_type), body);
    }

    pub(super) fn finish(self, dice: &mut Dice) -> Exchange {
        let (content_type, body) = match self.body {
            Body::None => (String::new(), Vec::new()),
            Body::Form => ("application/x-www-form-urlencoded".into(), form(&self.fields, dice)),
            Body::Json => ("application/json".into(), json(&self.fields, dice)),
            Body::Multipart => {
                (format!("multipart/form-data; boundary={BOUNDARY}"), self.multipart())
            }
            Body::Xml => {
                (dice.word("text/xml¦application/xml; charset=utf-8").into(), xml(&self.fields))
            }
            Body::Raw(content_type) => (content_type.into(), self.exchange.body.clone()),
        };
        let mut implied = Vec::new();
        if self.body != Body::None {
            implied.extend([
                ("Content-Type", content_type.into_bytes()),
                ("Content-Length", body.len().to_string().into()),
            ]);
        }
        if !self.cookies.is_empty() {
            let cookies: Vec<Vec<u8>> = self
                .cookies
                .iter()
                .map(|(name, value)| [name, &b"="[..], value].concat())
                .collect();
            implied
                .push(("Cookie", without_controls(&cookies.join(&b"; "[..])).trim_ascii().into()));
        }
        let mut exchange = self.exchange;
        for (name, value) in implied {
            if !exchange
                .headers
                .iter()
                .any(|(other, _)| other.eq_ignore_ascii_case(name.as_bytes()))
            {
                exchange.headers.push((name.into(), value));
            }
        }
        exchange.headers.retain(|(name, _)| {
            !self.removed.iter().any(|removed| removed.eq_ignore_ascii_case(name))
        });
        exchange.method = self.method.unwrap_or(if self.body == Body::None {
            b"GET".into()
        } else {
            b"POST".into()
        });
        exchange.target = self.path;
        if !self.query.is_empty() {
            exchange.target.push(if exchange.target.contains(&b'?') { b'&' } else { b'?' });
            exchange.target.extend(form(&self.query, dice));
        }
        Exchange { body, ..exchange }
    }

    fn multipart(&self) -> Vec<u8> {
        let quoted = |text: &[u8]| {
            let escaped =
                |byte: u8| if b"\"\\".contains(&byte) { vec![b'\\', byte] } else { vec![byte] };
            [
                &b"\""[..],
                &without_controls(text).into_iter().flat_map(escaped).collect::<Vec<_>>(),
                b"\"",
            ]
            .concat()
        };
        let opening = format!("--{BOUNDARY}\r\nContent-Disposition: form-data; name=").into_bytes();
        let mut body = Vec::new();
        for (name, value) in &self.fields {
            body.extend([&opening, &quoted(name), &b"\r\n\r\n"[..], value, b"\r\n"].concat());
        }
        for (field, name, header) in &self.files {
            let header =
                header.as_deref().map_or(b"Content-Type: image/png".into(), without_controls);
            let content = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR and sixty more bytes of a picture that nobody opens";
            body.extend(
                [
                    &opening,
                    &quoted(field),
                    &b"; filename="[..],
                    &quoted(name),
                    b"\r\n",
                    &header,
                    b"\r\n\r\n",
                    content,
                    b"\r\n",
                ]
                .concat(),
            );
        }
        [body, format!("--{BOUNDARY}--\r\n").into()].concat()
    }
}

pub(super) fn percent_encoded(text: &[u8], kept: &[u8]) -> Vec<u8> {
    let encode = |byte: &u8| {
        if byte.is_ascii_alphanumeric() || kept.contains(byte) {
            vec![*byte]
        } else {
            format!("%{byte:02X}").into()
        }
    };
    text.iter().flat_map(encode).collect()
}

fn without_controls(text: &[u8]) -> Vec<u8> {
    text.iter()
        .flat_map(|byte| {
            if byte.is_ascii_control() && *byte != b'\t' {
                percent_encoded(&[*byte], b"")
            } else {
                vec![*byte]
            }
        })
        .collect()
}

fn form(pairs: &[Pair], dice: &mut Dice) -> Vec<u8> {
    let kept = dice.word("-._¦-._ ¦-._ *~!'()/:@,;$").as_bytes();
    let pairs: Vec<Vec<u8>> = pairs
        .iter()
        .map(|(name, value)| {
            [percent_encoded(name, kept), percent_encoded(value, kept)].join(&b'=')
        })
        .collect();
    pairs.join(&b'&').into_iter().map(|byte| if byte == b' ' { b'+' } else { byte }).collect()
}

fn text_of(bytes: &[u8]) -> String {
    String::from_utf8(bytes.into())
        .unwrap_or_else(|_| bytes.iter().copied().map(char::from).collect())
}

fn json(pairs: &[Pair], dice: &mut Dice) -> Vec<u8> {
    let members = pairs.iter().map(|(name, value)| (text_of(name), text_of(value).into()));
    let object = serde_json::Value::Object(members.collect());
    let document = match dice.below(4) {
        0 => serde_json::json!({ "order": object, "ids": [1, 2.5], "gift": false, "note": null }),
        1 => serde_json::json!([object, [["a"]]]),
        _ => object,
    };
    let text = if dice.one_in(3) { format!("{document:#}") } else { document.to_string() };
    if dice.one_in(3) { text.replace('<', "\\u003c").into() } else { text.into() }
}

fn xml(pairs: &[Pair]) -> Vec<u8> {
    let escaped = |text: &[u8]| -> String {
        let escape = |c: char| match c {
            '<' => "&lt;".into(),
            '&' => "&amp;".into(),
            '>' | '"' | '\t' | '\n' | '\r' => format!("&#{};", u32::from(c)),
            '\0'..' ' => " ".into(),
            c => c.to_string(),
        };
        text_of(text).chars().map(escape).collect()
    };
    let items: String = pairs
        .iter()
        .map(|(name, value)| format!("<item name=\"{}\">{}</item>", escaped(name), escaped(value)))
        .collect();
    format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<order>{items}</order>\n").into()
}
