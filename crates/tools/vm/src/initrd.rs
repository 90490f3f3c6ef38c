//! The initrd: a cpio archive (Linux's `buffer-format.rst`) with no date and no owner, under zstd.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use boot::{Role, layout};
use startup::{Kind, Tree};

struct Archive<W>(W);

const FOLDER: u64 = 0o040_755;
const LINK: u64 = 0o120_777;
const FILE: u64 = 0o100_644;
const PROGRAM: u64 = 0o100_755;
const DEVICE: u64 = 0o020_600;
/// The only device in it, which the kernel opens for process 1.
const CONSOLE: [u64; 2] = [5, 1];
const LEVEL: i32 = 1;

pub(crate) fn pack(files: &Tree, program: &str, role: Role) -> io::Result<Vec<u8>> {
    let mut archive = Archive(zstd::Encoder::new(Vec::new(), LEVEL)?);
    for (path, node) in files.nodes() {
        match &node.kind {
            Kind::Folder => archive.add(path, FOLDER, b"")?,
            Kind::Link(target) => archive.add(path, LINK, target)?,
            // The other bits depend on the umask of whoever installed it.
            Kind::File(content) => {
                let mode = if node.mode & 0o100 == 0 { FILE } else { PROGRAM };
                archive.stream(path, mode, content.size, content.open()?)?;
            }
        }
    }
    for folder in layout::FOLDERS.into_iter().chain(["/etc", layout::MODULES]) {
        archive.add(folder, FOLDER, b"")?;
    }
    for (path, mode, content) in [
        ("/dev/console", DEVICE, ""),
        ("/etc/hosts", FILE, "127.0.0.1 localhost\n::1 localhost\n"),
        ("/etc/nsswitch.conf", FILE, "hosts: files dns\n"),
        ("/etc/resolv.conf", LINK, layout::RESOLVER),
        (layout::INIT, LINK, program),
        (layout::ROLE, FILE, &role.to_string()),
        ("TRAILER!!!", 0, ""),
    ] {
        archive.add(path, mode, content.as_bytes())?;
    }
    archive.0.finish()
}

impl<W: Write> Archive<W> {
    fn add(&mut self, path: impl AsRef<Path>, mode: u64, content: &[u8]) -> io::Result<()> {
        self.stream(path.as_ref(), mode, content.len() as u64, content)
    }

    fn stream(&mut self, path: &Path, mode: u64, size: u64, content: impl Read) -> io::Result<()> {
        let refuse = |cause| Err(io::Error::other(format!("{} {cause}", path.display())));
        if size > u32::MAX.into() {
            return refuse("is too large for an initrd");
        }
        let name = path.strip_prefix("/").unwrap_or(path).as_os_str().as_bytes();
        let ([major, minor], length) =
            (if mode == DEVICE { CONSOLE } else { [0; 2] }, name.len() + 1);
        let fields = [0, mode, 0, 0, 1, 0, size, 0, 0, major, minor, length as u64, 0];
        let mut head = b"070701".to_vec();
        fields.iter().try_for_each(|field| write!(head, "{field:08x}"))?;
        head.extend(name);
        head.resize((head.len() + 1).next_multiple_of(4), 0);
        self.0.write_all(&head)?;
        if io::copy(&mut BufReader::with_capacity(1 << 18, content), &mut self.0)? != size {
            return refuse("changed while it was being packed");
        }
        io::copy(&mut io::repeat(0).take(size.next_multiple_of(4) - size), &mut self.0).map(drop)
    }
}
