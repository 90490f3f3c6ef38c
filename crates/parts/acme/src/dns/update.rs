//! One DNS UPDATE (RFC 2136) over TCP, with both directions signed by TSIG (RFC 8945).

use std::io;
use std::time::Duration;

use aws_lc_rs::hmac;
use clock::Time;
use secret::Secret;
use site::Address;
use site::acme::TsigAlgorithm;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Action, Txt};
use crate::Outside;
use crate::error::Error;

pub(super) struct Update {
    message: Vec<u8>,
    /// The reply's MAC covers it, so no other reply can stand in.
    mac: hmac::Tag,
    tsig: Tsig,
}

pub(super) struct Tsig {
    /// Both in wire form.
    name: Vec<u8>,
    algorithm: Vec<u8>,
    key: hmac::Key,
}

/// What a reply says, before its MAC is checked.
struct Reply<'a> {
    code: u8,
    signature: Option<Signature<'a>>,
}

struct Signature<'a> {
    /// The message up to the TSIG record.
    before: &'a [u8],
    time_and_fudge: &'a [u8],
    mac: &'a [u8],
    original_id: &'a [u8],
    error: u16,
    other: &'a [u8],
}

const DEADLINE: Duration = Duration::from_secs(30);
const OPCODE_UPDATE: u16 = 5 << 11;
const TYPE_SOA: u16 = 6;
const TYPE_TXT: u16 = 16;
const TYPE_TSIG: u16 = 250;
const CLASS_IN: u16 = 1;
const CLASS_NONE: u16 = 254;
const CLASS_ANY: u16 = 255;
const TTL: u32 = 10;
const FUDGE: u16 = 300;
const HEADER: usize = 12;

impl Update {
    pub(super) fn new(
        zone: &str,
        action: Action,
        record: &Txt,
        tsig: Tsig,
        now: Time,
    ) -> Result<Self, Error> {
        let id = secret::random::<2>();
        let mut message = [&id[..], &words(&[OPCODE_UPDATE, 1, 0, 1, 0])].concat();
        message.extend([wire_name(zone)?, words(&[TYPE_SOA, CLASS_IN])].concat());
        // RFC 2136, 2.5.1 and 2.5.4: add one record, or delete that one.
        let (class, ttl) =
            if action == Action::Present { (CLASS_IN, TTL) } else { (CLASS_NONE, 0) };
        let length = u8::try_from(record.value.len()).or(Err("the record is too long"))?;
        let text = [&[length], record.value.as_bytes()].concat();
        message.extend(resource(&wire_name(&record.name)?, TYPE_TXT, class, ttl, &text));

        let time = [&now.as_secs().to_be_bytes()[2..], &FUDGE.to_be_bytes()].concat();
        let mac = hmac::sign(&tsig.key, &[&message[..], &tsig.variables(&time, 0, &[])].concat());
        let data = [&tsig.algorithm[..], &time, &counted(mac.as_ref()), &id, &[0; 4]].concat();
        message.extend(resource(&tsig.name, TYPE_TSIG, CLASS_ANY, 0, &data));
        message[HEADER - 1] = 1;
        Ok(Self { message, mac, tsig })
    }

    pub(super) async fn send(&self, server: &Address, outside: &Outside) -> Result<(), Error> {
        let exchange = async {
            let address = Address { port: server.port.or(Some(53)), ..server.clone() }.to_string();
            let found = tokio::task::spawn_blocking(move || notation::resolver::resolve(&address));
            let mut allowed = found.await??;
            allowed.retain(|address| outside.allows(address.ip()));
            if allowed.is_empty() {
                return Err(io::Error::other(Outside::OUT_OF_REACH));
            }
            let mut stream = TcpStream::connect(&allowed[..]).await?;
            stream.write_all(&counted(&self.message)).await?;
            let mut reply = vec![0; stream.read_u16().await?.into()];
            stream.read_exact(&mut reply).await?;
            io::Result::Ok(reply)
        };
        let reply = tokio::time::timeout(DEADLINE, exchange).await;
        let reply = reply.unwrap_or_else(|elapsed| Err(elapsed.into()));
        self.check(&reply.map_err(|error| format!("no answer from {server}: {error}"))?)
    }

    fn check(&self, reply: &[u8]) -> Result<(), Error> {
        let Reply { code, signature } = Reply::parse(reply).ok_or("the reply is not DNS")?;
        // A refusal need not be signed: a server cannot sign with a key that it does not have.
        let refusal = match (code, signature.as_ref().map_or(0, |signature| signature.error)) {
            (0, 0) => None,
            (_, 16) => Some("the key is wrong (BADSIG)".to_owned()),
            (_, 17) => Some("it does not accept this key name and algorithm (BADKEY)".to_owned()),
            (_, 18) => Some("its clock is more than 5 minutes from ours (BADTIME)".to_owned()),
            (5, _) => Some("its rules do not allow it (REFUSED)".to_owned()),
            (9, _) => Some("it has no such zone, or none for this key (NOTAUTH)".to_owned()),
            (code, error) => Some(format!("code {code}, TSIG error {error}")),
        };
        if let Some(refusal) = refusal {
            return Err(format!("the DNS server refuses: {refusal}").into());
        }
        let verify = |signature: Signature<'_>| {
            hmac::verify(&self.tsig.key, &self.covered(&signature), signature.mac).ok()
        };
        Ok(signature.and_then(verify).ok_or("the DNS server's reply is not signed with the key")?)
    }

    /// RFC 8945, 4.3: the request's MAC, the reply as it was before signing, and the variables.
    fn covered(&self, signature: &Signature<'_>) -> Vec<u8> {
        let Signature { before, time_and_fudge, original_id, error, other, .. } = *signature;
        let additional = u16::from_be_bytes([before[HEADER - 2], before[HEADER - 1]]);
        [
            &counted(self.mac.as_ref()),
            original_id,
            &before[2..HEADER - 2],
            &additional.wrapping_sub(1).to_be_bytes(),
            &before[HEADER..],
            &self.tsig.variables(time_and_fudge, error, other),
        ]
        .concat()
    }
}

impl Tsig {
    pub(super) fn new(name: &str, algorithm: TsigAlgorithm, key: &Secret) -> Result<Self, Error> {
        let (algorithm, hash) = match algorithm {
            TsigAlgorithm::HmacSha256 => ("hmac-sha256", hmac::HMAC_SHA256),
            TsigAlgorithm::HmacSha384 => ("hmac-sha384", hmac::HMAC_SHA384),
            TsigAlgorithm::HmacSha512 => ("hmac-sha512", hmac::HMAC_SHA512),
        };
        let key = hmac::Key::new(hash, key.expose());
        Ok(Self { name: wire_name(name)?, algorithm: wire_name(algorithm)?, key })
    }

    /// RFC 8945, 4.3.3.
    fn variables(&self, time_and_fudge: &[u8], error: u16, other: &[u8]) -> Vec<u8> {
        let (class_and_ttl, error) = (words(&[CLASS_ANY, 0, 0]), error.to_be_bytes());
        [&self.name[..], &class_and_ttl, &self.algorithm, time_and_fudge, &error, &counted(other)]
            .concat()
    }
}

impl<'a> Reply<'a> {
    fn parse(message: &'a [u8]) -> Option<Self> {
        let mut rest = Cursor(message);
        let (_id, flags, zones) = (rest.word()?, rest.word()?, rest.word()?);
        let records = u32::from(rest.word()?) + u32::from(rest.word()?) + u32::from(rest.word()?);
        for _ in 0..zones {
            rest.skip_name()?;
            rest.take(4)?;
        }
        let mut last = None;
        for _ in 0..records {
            let before = &message[..message.len() - rest.0.len()];
            rest.skip_name()?;
            let (kind, _class_and_ttl, data) = (rest.word()?, rest.take(6)?, rest.counted()?);
            last = (kind == TYPE_TSIG).then_some((before, Cursor(data)));
        }
        let signature = last.and_then(|(before, mut data)| {
            data.skip_name()?;
            Some(Signature {
                before,
                time_and_fudge: data.take(8)?,
                mac: data.counted()?,
                original_id: data.take(2)?,
                error: data.word()?,
                other: data.counted()?,
            })
        });
        (flags >> 15 == 1).then_some(Self { code: flags.to_be_bytes()[1] & 0xf, signature })
    }
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn word(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(self.take(2)?.try_into().ok()?))
    }

    fn counted(&mut self) -> Option<&'a [u8]> {
        let length = self.word()?;
        self.take(length.into())
    }

    /// A name ends with an empty label or with a pointer, which is not followed.
    fn skip_name(&mut self) -> Option<()> {
        loop {
            match self.take(1)?[0] {
                0 => return Some(()),
                0xc0.. => return self.take(1).map(drop),
                length => self.take(length.into())?,
            };
        }
    }
}

fn wire_name(name: &str) -> Result<Vec<u8>, Error> {
    let mut wire = Vec::new();
    for label in name.split('.') {
        let length = u8::try_from(label.len()).ok().filter(|length| (1..=63).contains(length));
        wire.push(length.filter(|_| name.len() <= 253).ok_or("the name is too long for DNS")?);
        wire.extend(label.bytes());
    }
    wire.push(0);
    Ok(wire)
}

fn resource(name: &[u8], kind: u16, class: u16, ttl: u32, data: &[u8]) -> Vec<u8> {
    [name, &words(&[kind, class]), &ttl.to_be_bytes(), &counted(data)].concat()
}

fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// Nothing here is longer than a DNS message, whose length has 16 bits.
fn counted(bytes: &[u8]) -> Vec<u8> {
    [&u16::try_from(bytes.len()).unwrap_or(u16::MAX).to_be_bytes(), bytes].concat()
}

/// For fuzzing: whether `reply` passes as the answer to an update under a new random key.
#[doc(hidden)]
pub fn check_update_reply(reply: &[u8]) -> bool {
    sample().is_ok_and(|update| update.check(reply).is_ok())
}

fn sample() -> Result<Update, Error> {
    let key = Secret::new(secret::random::<32>().into());
    let tsig = Tsig::new("key", TsigAlgorithm::HmacSha256, &key)?;
    let record = Txt { name: "_acme-challenge.a.test".into(), value: "v".into() };
    Update::new("a.test", Action::Present, &record, tsig, Time::EPOCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn success(update: &Update) -> Vec<u8> {
        let Update { message, mac, tsig } = update;
        let (id, time) = (&message[..2], [0; 8]);
        let mut reply = [id, &words(&[0x8000 | OPCODE_UPDATE, 0, 0, 0, 0])].concat();
        let covered = [counted(mac.as_ref()), reply.clone(), tsig.variables(&time, 0, &[])];
        let mac = hmac::sign(&tsig.key, &covered.concat());
        let data = [&tsig.algorithm[..], &time, &counted(mac.as_ref()), id, &[0; 4]].concat();
        reply.extend(resource(&tsig.name, TYPE_TSIG, CLASS_ANY, 0, &data));
        reply[HEADER - 1] = 1;
        reply
    }

    #[tokio::test]
    async fn a_server_outside_the_operators_networks_is_not_called() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap().to_string().parse().unwrap();
        std::thread::spawn(move || drop(listener.accept()));
        let fleet = Outside { clock: clock::Clock::host(), networks: Some(Default::default()) };
        let error = sample().unwrap().send(&server, &fleet).await.unwrap_err();
        assert!(error.to_string().ends_with(Outside::OUT_OF_REACH), "{error}");
    }

    #[test]
    fn only_a_whole_reply_that_is_signed_for_this_request_counts_as_success() {
        let update = sample().unwrap();
        let reply = success(&update);
        update.check(&reply).unwrap();
        assert!((0..reply.len()).all(|cut| update.check(&reply[..cut]).is_err()));
        assert!(update.check(&success(&sample().unwrap())).is_err());
        let unsigned = [&reply[..HEADER - 1], &[0]].concat();
        assert!(update.check(&unsigned).unwrap_err().to_string().contains("not signed"));
        assert!(update.check(&update.message).is_err());
    }
}
