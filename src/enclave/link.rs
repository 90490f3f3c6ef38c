//! The links from an edge's enclave to its keyserver's: the attested channel, over TCP.
//!
//! Two measurements cannot each hold the other. So the keyserver's holds the edge's MRENCLAVE, and
//! the edge takes the first keyserver that it meets, keeps to it, and names it in its own build.
//! A keyserver serves only an edge whose build names that keyserver. Owners pin the keyserver.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use channel::{AttestedStream, Credential};
use manifest::Role;
use notation::{Format, List};
use secret::Digest;
use tee::{Build, Claims, PlatformKind, Policy, Rule};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::{Enclave, build};
use crate::failure::Failure;
use crate::output::log;

/// The one variable that Gramine's manifests take from the host.
pub(crate) const ADDRESS_VARIABLE: &str = "PHOENIX_LINK";
const DEFAULT_ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7444);
/// The keyserver's first bytes on each link: this version, and its identity. They prove nothing.
const GREETING: Format = Format::new("keyserver's greeting", 1);
const DEADLINE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(100);

pub(super) fn address() -> Result<SocketAddr, Failure> {
    let Ok(text) = std::env::var(ADDRESS_VARIABLE) else { return Ok(DEFAULT_ADDRESS.into()) };
    let address = text.parse::<edge::Address>();
    Ok(address.map_err(|error| Failure::usage(format!("{ADDRESS_VARIABLE}: {error}")))?.0)
}

/// Waits for a keyserver, and returns the identity that it claims.
pub(super) async fn meet(address: SocketAddr) -> Digest {
    let mut has_said = false;
    loop {
        match connect(address).await {
            Ok((_, identity)) => return identity,
            Err(_) if has_said => {}
            Err(error) => log(format!("edge: waiting for the keyserver at {address}: {error}")),
        }
        has_said = true;
        sleep(PAUSE).await;
    }
}

pub(super) async fn dial(
    edge: &Enclave,
    address: SocketAddr,
    keyserver: Digest,
) -> Result<AttestedStream, Failure> {
    let policy = beside(&edge.claims().await?, keyserver);
    let (stream, own) = (connect(address).await?.0, Credential::attested(edge.attester(), None));
    Ok(channel::dial_keyserver(stream, &own, &policy, &edge.clock).await?.0)
}

/// `edge` is an MRENCLAVE. `None` is for a caller that wanted only the greeting.
pub(super) async fn accept(
    keyserver: &Enclave,
    mut stream: TcpStream,
    edge: Digest,
) -> Result<Option<AttestedStream>, Failure> {
    let claims = keyserver.claims().await?;
    stream.set_nodelay(true)?;
    stream.write_all(&[&[GREETING.version()], &claims.identity.0[..]].concat()).await?;
    if timeout(DEADLINE, stream.peek(&mut [0])).await?? == 0 {
        return Ok(None);
    }
    let policy = for_edge(&claims, &keyserver.conclave, edge);
    let own = Credential::attested(keyserver.attester(), None);
    Ok(Some(channel::accept_edge(stream, &own, &policy, &keyserver.clock).await?))
}

async fn connect(address: SocketAddr) -> io::Result<(TcpStream, Digest)> {
    let greeted = async {
        let (mut stream, mut greeting) = (TcpStream::connect(address).await?, [0; 33]);
        stream.set_nodelay(true)?;
        stream.read_exact(&mut greeting).await?;
        let identity = GREETING.body(&greeting).map_err(io::Error::other)?;
        Ok((stream, Digest(identity.try_into().map_err(io::Error::other)?)))
    };
    timeout(DEADLINE, greeted).await?
}

/// What the keyserver that gave `own` asks of an edge. `sim` has no MRENCLAVE.
fn for_edge(own: &Claims, conclave: &Digest, mr_enclave: Digest) -> Policy {
    let build = build(conclave, Role::Edge, Some(own.identity));
    if own.platform == PlatformKind::Sim {
        return beside(own, build);
    }
    beside(own, Build::identity(&tee::intel::enclave_identity(&mr_enclave.0, &[0; 64]), &build))
}

/// Accepts `identity` on the processor that gave `own`, and in no worse a state. So what a policy
/// says of one enclave's machine holds for the other's.
fn beside(own: &Claims, identity: Digest) -> Policy {
    let hardware = own.hardware.clone().map(|name| List(vec![name]));
    let rule = Rule { identity: List(vec![identity]), hardware, ..Rule::pinning(own) };
    Policy { conclave: vec![rule], ..Policy::default() }
}

#[cfg(test)]
mod tests {
    use tee::{Evidence, ReportData};
    use testbed::{Intel, NOW};

    use super::*;

    const CONCLAVE: Digest = Digest([0xc0; 32]);
    const EDGE: Digest = Digest([0xed; 32]);

    #[allow(clippy::disallowed_methods)]
    fn claims(mr_enclave: Digest, digest: Digest, debug: bool) -> Claims {
        let (mut intel, build) =
            (Intel::new(3), Build { digest, report_data: ReportData([0; 64]) });
        tee::trust_test_root(&intel.root.der);
        intel.body[64..96].copy_from_slice(&mr_enclave.0);
        intel.body[48] = if debug { 2 } else { 0 };
        let (quote, collateral) = (intel.quote(&build.to_sign().0), intel.collateral().to_string());
        let bare = Evidence::new(PlatformKind::Sgx, quote, collateral.into());
        Evidence { build: Some(build), ..bare }.verify(NOW).unwrap()
    }

    #[test]
    fn a_keyserver_on_sgx_takes_only_its_own_edge_on_its_own_processor() {
        let keyserver = claims(Digest([1; 32]), build(&CONCLAVE, Role::Keyserver, None), false);
        let policy = for_edge(&keyserver, &CONCLAVE, EDGE);
        let naming = |keyserver| build(&CONCLAVE, Role::Edge, Some(keyserver));
        let mut edge = claims(EDGE, naming(keyserver.identity), false);
        assert_eq!(policy.check_conclave(&edge, NOW), Ok(()));
        edge.hardware = Some("another".into());
        for (stranger, field) in [
            (edge, "hardware"),
            (claims(Digest([2; 32]), naming(keyserver.identity), false), "identity"),
            (claims(EDGE, naming(Digest([3; 32])), false), "identity"),
            (claims(EDGE, naming(keyserver.identity), true), "debug"),
        ] {
            let refusal = policy.check_conclave(&stranger, NOW).unwrap_err().to_string();
            assert!(refusal.contains(field), "{refusal}");
        }
    }
}
