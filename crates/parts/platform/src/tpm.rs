//! A TPM 2.0, through its device or an emulator's socket (TCG "Trusted Platform Module Library",
//! part 3). Both keys are primary keys, which the TPM derives again each time, so nothing is stored.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;
use secret::{Digest, Key, Secret};
use tee::tpm::Quote;
use tee::{Reader, Refusal, ReportData};

use crate::hardware::{Driver, Report, key_from};
use crate::kernel::at;

#[derive(Debug)]
pub(crate) struct Tpm {
    /// Locked, because a TPM does one thing at a time and holds few objects.
    device: Mutex<PathBuf>,
    pcrs: Vec<u8>,
}

/// Dropping it frees what it loaded: an emulator's socket has no resource manager to do that.
pub(crate) struct Link {
    file: File,
    loaded: Vec<[u8; 4]>,
}

/// A sentence for the operator.
#[derive(Debug)]
pub(crate) struct Failure(String);

type Command = (&'static str, u32);
const CREATE_PRIMARY: Command = ("CreatePrimary", 0x131);
const STARTUP: Command = ("Startup", 0x144);
const HMAC: Command = ("HMAC", 0x155);
const QUOTE: Command = ("Quote", 0x158);
const FLUSH_CONTEXT: Command = ("FlushContext", 0x165);
const START_AUTH_SESSION: Command = ("StartAuthSession", 0x176);
const PCR_READ: Command = ("PCR_Read", 0x17e);
const POLICY_PCR: Command = ("PolicyPCR", 0x17f);
const POLICY_GET_DIGEST: Command = ("PolicyGetDigest", 0x189);

const OWNER: [u8; 4] = 0x4000_0001_u32.to_be_bytes();
const NO_HANDLE: [u8; 4] = 0x4000_0007_u32.to_be_bytes();
const ENDORSEMENT: [u8; 4] = 0x4000_000b_u32.to_be_bytes();
pub(crate) const EMPTY_PASSWORD: &[u8] = &[0x40, 0, 0, 9, 0, 0, 0, 0, 0];

const EMPTY: &[u8] = &[0, 0];
const NULL: &[u8] = &[0, 0x10];
const SHA256: &[u8] = &[0, 0x0b];
/// Made inside this TPM, never to leave it, exempt from lockout, and for signing.
const SIGNING_KEY: u32 = 0x0004_0432;
const WITH_PASSWORD: u32 = 1 << 6;
const ADMIN_WITH_POLICY: u32 = 1 << 7;
/// It signs only what the TPM itself wrote.
const RESTRICTED: u32 = 1 << 16;
/// A P-256 `SubjectPublicKeyInfo`, up to the point's coordinates.
const P256_PREFIX: &[u8] = b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\
    \x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00\x04";

const NOT_STARTED: u32 = 0x100;
/// Yielded, testing, and retry.
const BUSY: [u32; 3] = [0x908, 0x90a, 0x922];
const PATIENCE: Duration = Duration::from_secs(10);

impl Tpm {
    pub(crate) fn new(device: PathBuf, pcrs: &[u8]) -> Self {
        Self { device: Mutex::new(device), pcrs: pcrs.into() }
    }

    fn with<T>(&self, work: impl FnOnce(&mut Link) -> Result<T, Failure>) -> Result<T, String> {
        let device = self.device.lock();
        let name = device.display().to_string();
        work(&mut at(&name, Link::open(&device))?)
            .map_err(|Failure(cause)| format!("{name}: {cause}"))
    }

    fn quote(&self, link: &mut Link, data: &ReportData) -> Result<Quote, Failure> {
        let (ecc, ecdsa, p256) = (&[0, 0x23], &[0, 0x18], &[0, 3]);
        let attributes = (SIGNING_KEY | WITH_PASSWORD | RESTRICTED).to_be_bytes();
        let fixed = [ecc, SHA256, &attributes, EMPTY, NULL, ecdsa, SHA256, p256, NULL].concat();
        let template = [&fixed, &sized(b"phoenix attestation key 1"), EMPTY].concat();
        let (key, public) = link.create_primary(ENDORSEMENT, &template)?;
        let mut public = Reader::new("TPM's key", public.get(fixed.len()..).unwrap_or_default());
        let public = [P256_PREFIX, public.tpm2b()?, public.tpm2b()?].concat();

        let pcrs = self.pcrs.iter().map(|&pcr| Ok((pcr, link.read_pcr(pcr)?)));
        let pcrs = pcrs.collect::<Result<_, Failure>>()?;
        let request = [&sized(&Digest::of(&data.0).0), NULL, &selection(&self.pcrs)].concat();
        let reply = link.call(QUOTE, &key, EMPTY_PASSWORD, &request)?;
        let mut reply = parameters(reply.expose())?;
        let attest = reply.tpm2b()?.into();
        Ok(Quote { attest, signature: reply.rest().into(), key: public, pcrs, report_data: *data })
    }

    /// The key's policy is part of what it derives from, so other PCR values give another key, and
    /// the TPM refuses to use this one once they have moved.
    fn seal(&self, link: &mut Link) -> Result<Secret, Failure> {
        let (nonce, as_policy) = (sized(&secret::random::<16>()), &[1]);
        let request = [&nonce, EMPTY, as_policy, NULL, SHA256].concat();
        let started = link.call(START_AUTH_SESSION, &[NO_HANDLE; 2].concat(), &[], &request)?;
        let session = Reader::new("TPM's reply", started.expose()).array()?;
        link.loaded.push(session);
        link.call(POLICY_PCR, &session, &[], &[EMPTY, &selection(&self.pcrs)].concat())?;
        let policy = link.call(POLICY_GET_DIGEST, &session, &[], &[])?;

        let (keyed_hash, hmac) = (&[0, 0x08], &[0, 0x05]);
        let attributes = (SIGNING_KEY | ADMIN_WITH_POLICY).to_be_bytes();
        let template = [keyed_hash, SHA256, &attributes, policy.expose(), hmac, SHA256, EMPTY];
        let (key, _) = link.create_primary(OWNER, &template.concat())?;
        let (keep_session, label) = (&[1], sized(b"phoenix sealing 1"));
        let authorization = [&session, &nonce[..], keep_session, EMPTY].concat();
        let reply = link.call(HMAC, &key, &authorization, &[&label, SHA256].concat())?;
        Ok(Secret::new(parameters(reply.expose())?.tpm2b()?.into()))
    }
}

impl Driver for Tpm {
    fn report(&self, data: &ReportData) -> Result<Report, String> {
        Ok(Report {
            bytes: self.with(|link| self.quote(link, data))?.encode(),
            ..Report::default()
        })
    }

    fn sealing_root(&self) -> Result<Option<Key>, String> {
        key_from(self.with(|link| self.seal(link))?.expose())
    }
}

impl Link {
    pub(crate) fn open(device: &Path) -> io::Result<Self> {
        let kind = fs::metadata(device)?.file_type();
        let file = if kind.is_socket() {
            let socket = UnixStream::connect(device)?;
            socket.set_read_timeout(Some(PATIENCE))?;
            socket.set_write_timeout(Some(PATIENCE))?;
            OwnedFd::from(socket).into()
        } else if kind.is_char_device() {
            File::options().read(true).write(true).open(device)?
        } else {
            return Err(io::Error::other("it is neither a device nor a socket"));
        };
        Ok(Self { file, loaded: Vec::new() })
    }

    /// Returns the handle and the `TPMT_PUBLIC`.
    fn create_primary(
        &mut self,
        under: [u8; 4],
        template: &[u8],
    ) -> Result<([u8; 4], Vec<u8>), Failure> {
        let (no_secret, no_pcrs) = (sized(&[0; 4]), &[0; 4]);
        let request = [&no_secret, &sized(template), EMPTY, no_pcrs].concat();
        let reply = self.call(CREATE_PRIMARY, &under, EMPTY_PASSWORD, &request)?;
        let mut reply = Reader::new("TPM's reply", reply.expose());
        let handle = reply.array()?;
        self.loaded.push(handle);
        Ok((handle, parameters(reply.rest())?.tpm2b()?.into()))
    }

    fn read_pcr(&mut self, pcr: u8) -> Result<Digest, Failure> {
        let reply = self.call(PCR_READ, &[], &[], &selection(&[pcr]))?;
        match reply.expose() {
            [_, _, _, _, rest @ ..] if rest.starts_with(&selection(&[pcr])) => rest.last_chunk(),
            _ => None,
        }
        .map(|value| Digest(*value))
        .ok_or_else(|| Failure(format!("the TPM has no PCR {pcr} in its SHA-256 bank")))
    }

    /// Returns what follows the reply's header.
    pub(crate) fn call(
        &mut self,
        (name, code): Command,
        handles: &[u8],
        authorization: &[u8],
        request: &[u8],
    ) -> Result<Secret, Failure> {
        let length = |count: usize| u32::try_from(count).unwrap_or(u32::MAX).to_be_bytes();
        let (tag, body) = match authorization.len() {
            0 => ([0x80, 1], [handles, request].concat()),
            count => ([0x80, 2], [handles, &length(count), authorization, request].concat()),
        };
        let command = [&tag[..], &length(10 + body.len()), &code.to_be_bytes(), &body].concat();
        let mut status = 0;
        for attempt in 0..10 {
            let reply =
                self.exchange(&command).map_err(|e| Failure(format!("TPM2_{name}: {e}")))?;
            let mut reply = Reader::new("TPM's reply", reply.expose());
            (_, status) = (reply.take(6)?, reply.u32_be()?);
            match status {
                0 => return Ok(Secret::new(reply.rest().into())),
                // Firmware starts a real TPM, but nothing has started a fresh emulator.
                NOT_STARTED if code != STARTUP.1 => _ = self.call(STARTUP, &[], &[], EMPTY)?,
                _ if BUSY.contains(&status) => {
                    std::thread::sleep(attempt * Duration::from_millis(20))
                }
                _ => break,
            }
        }
        let advice = if status == 0x9a2 { "; its hierarchies must have no password" } else { "" };
        Err(Failure(format!("the TPM refused TPM2_{name} with code {status:#x}{advice}")))
    }

    fn exchange(&mut self, command: &[u8]) -> io::Result<Secret> {
        self.file.write_all(command)?;
        let (mut reply, mut filled) = (vec![0; 4096], 0);
        let stated = |reply: &[u8]| u32::from_be_bytes([reply[2], reply[3], reply[4], reply[5]]);
        while filled < 10 || filled < stated(&reply) as usize {
            match self.file.read(&mut reply[filled..]) {
                Ok(0) => return Err(io::Error::other("the reply is cut short or too long")),
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    // What does not answer this would not answer a flush either.
                    self.loaded.clear();
                    return Err(error);
                }
            }
        }
        reply.truncate(filled);
        Ok(Secret::new(reply))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        while let Some(handle) = self.loaded.pop() {
            _ = self.call(FLUSH_CONTEXT, &[], &[], &handle);
        }
    }
}

impl From<Refusal> for Failure {
    fn from(_: Refusal) -> Self {
        Self("the TPM's reply is cut short".into())
    }
}

/// Of a reply to a command that had an authorization.
fn parameters(reply: &[u8]) -> Result<Reader<'_>, Refusal> {
    let mut reader = Reader::new("TPM's reply", reply);
    let length = reader.u32_be()?;
    Ok(Reader::new("TPM's reply", reader.take(length as usize)?))
}

/// A `TPML_PCR_SELECTION` in the SHA-256 bank.
fn selection(pcrs: &[u8]) -> Vec<u8> {
    let bitmap = pcrs.iter().fold(0_u32, |bitmap, &pcr| bitmap | 1 << pcr).to_le_bytes();
    [&[0, 0, 0, 1], SHA256, &[3], &bitmap[..3]].concat()
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&u16::try_from(bytes.len()).unwrap_or(u16::MAX).to_be_bytes(), bytes].concat()
}
