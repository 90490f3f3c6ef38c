//! The few things that the drivers ask of Linux or Gramine.

use std::fmt::Debug;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use secret::Secret;

pub(crate) trait Kernel: Debug + Send + Sync {
    fn exists(&self, path: &str) -> bool;
    fn read(&self, path: &str) -> io::Result<Vec<u8>>;
    fn write(&self, path: &str, bytes: &[u8]) -> io::Result<()>;
    fn make_folder(&self, path: &str) -> io::Result<()>;
    fn remove_folder(&self, path: &str) -> io::Result<()>;
    /// `SNP_GET_DERIVED_KEY`: takes a `snp_derived_key_req`, and gives a `snp_derived_key_resp`.
    fn derive_snp_key(&self, request: [u8; 32]) -> io::Result<Secret>;
}

#[derive(Debug)]
pub(crate) struct Linux;

pub(crate) const SEV_GUEST: &str = "/dev/sev-guest";
/// A quote has a few kilobytes, and AMD's certificates at most 16.
const LONGEST: u64 = 64 << 10;

/// `snp_guest_request_ioctl` in Linux's `include/uapi/linux/sev-guest.h`.
#[repr(C)]
struct GuestRequest {
    version: u8,
    request: u64,
    response: u64,
    error: u64,
}

impl Kernel for Linux {
    fn exists(&self, path: &str) -> bool {
        Path::new(path).exists()
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        // With room for all, so that one read gets one whole quote, and no key is copied.
        let mut bytes = Vec::with_capacity(32 << 10);
        File::open(path)?.take(LONGEST).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// configfs takes the bytes when the file is closed.
    fn write(&self, path: &str, bytes: &[u8]) -> io::Result<()> {
        File::options().write(true).open(path)?.write_all(bytes)
    }

    fn make_folder(&self, path: &str) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn remove_folder(&self, path: &str) -> io::Result<()> {
        fs::remove_dir(path)
    }

    #[allow(unsafe_code)]
    fn derive_snp_key(&self, request: [u8; 32]) -> io::Result<Secret> {
        const GET_DERIVED_KEY: libc::Ioctl = libc::_IOWR::<GuestRequest>(b'S' as u32, 1);
        let (device, mut response) = (File::open(SEV_GUEST)?, vec![0; 64]);
        let mut call = GuestRequest {
            version: 1,
            request: request.as_ptr() as u64,
            response: response.as_mut_ptr() as u64,
            error: 0,
        };
        // SAFETY: the kernel reads 32 bytes of `request` and writes 64 of `response`, and both
        // outlive the call.
        match unsafe { libc::ioctl(device.as_raw_fd(), GET_DERIVED_KEY, &raw mut call) } {
            0 => Ok(Secret::new(response)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Names the file in an error, and says what to do about the commonest one.
pub(crate) fn at<T>(path: &str, result: io::Result<T>) -> Result<T, String> {
    result.map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => format!("{path}: {error}; run as a user who may use it"),
        io::ErrorKind::NotFound => format!("{path}: {error}; see `phoenix doctor`"),
        _ => format!("{path}: {error}"),
    })
}
