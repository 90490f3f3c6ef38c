//! A provisioner and a time server on loopback, and emulated VMs that reach only what is forwarded.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use fixtures::{eventually, tool, tools_folder};
use serde_json::Value;

use crate::harness::{Finished, Fleet, Phoenix, Setup, run};

pub struct Lab {
    pub fleet: Fleet,
    /// The `[time]` table for a guest.
    pub time: String,
    time_server: SocketAddr,
    memory: &'static str,
    boots: Cell<u16>,
    _servers: [Phoenix; 2],
}

pub struct Vm {
    /// Where its one open port is.
    pub address: SocketAddr,
    name: String,
    qemu: Phoenix,
    _tpm: Phoenix,
}

/// Where a guest finds each port that is forwarded out.
pub const OUTSIDE: &str = "10.0.2.100";
pub const FIRMWARE: &str = "/usr/share/ovmf/OVMF.fd";
/// Emulation is slow, and far slower on a busy machine.
const LONGEST_WAIT: Duration = Duration::from_secs(400);

/// `phoenix image vm`, with Debian's kernel.
pub fn build(setup: &Setup, line: &str) -> Finished {
    let linux = tools_folder().join("linux");
    let mut command = setup.command(&["image", "vm"]);
    command.args(line.split(' ')).arg("--kernel").arg(linux.join("vmlinuz"));
    run(command.arg("--modules").arg(linux.join("lib/modules")))
}

/// Whether the kernel and the firmware are there; if not, a reported skip.
pub fn has_inputs() -> bool {
    [tools_folder().join("linux/vmlinuz"), FIRMWARE.into()]
        .iter()
        .all(|file| tool(file.to_str().unwrap()).is_some())
}

impl Lab {
    pub fn new(memory: &'static str) -> Option<Self> {
        let tools = ["qemu-system-x86_64", "swtpm", "swtpm_setup", "socat", "mke2fs", "curl"];
        if !has_inputs() || tools.iter().any(|name| tool(name).is_none()) {
            return None;
        }
        let fleet = Fleet::new(1, 0);
        let (setup, any_port) = (&fleet.setup, "127.0.0.1:0");
        let line = ["timeserver", "--listen", any_port, "--tcp", any_port, "--state", "time"];
        let server = Phoenix::spawn(setup, setup.command(&line));
        let (time_server, key) = (server.line_after("tcp://"), server.line_after("key = "));
        let time = format!("[[time.servers]]\naddress = 'tcp://{OUTSIDE}:2002'\nkey = {key}\n");
        // Firmware hashes the initrd once for each bank.
        fs::create_dir(setup.path("tpm")).unwrap();
        setup.write("swtpm.conf", "");
        let made =
            ["--tpm2", "--tpmstate", "tpm", "--pcr-banks", "sha256", "--config", "swtpm.conf"];
        run(setup.program("swtpm_setup").args(made)).success();
        let _servers = [fleet.provisioner(0), server];
        let time_server = time_server.parse().unwrap();
        Some(Self { fleet, time, time_server, memory, boots: Cell::new(0), _servers })
    }

    /// It starts with what is in the folder `NAME.files`.
    pub fn new_disk(&self, name: &str) {
        let (setup, files) = (&self.fleet.setup, format!("{name}.files"));
        fs::create_dir_all(setup.path(&files)).unwrap();
        File::create(setup.path(name)).unwrap().set_len(64 << 20).unwrap();
        let mut mkfs = setup.program(tool("mke2fs").unwrap().get_program());
        run(mkfs.args(["-q", "-t", "ext4", "-L", "phoenix-data", "-d", &files, name])).success();
    }

    /// Boots the image in the folder `image`, with `NAME.config` and the disk `data`. Each VM of a
    /// lab has a copy of one TPM, so only what it booted tells it from the others.
    pub fn boot(
        &self,
        name: &str,
        (image, data): (&str, &str),
        port: &str,
        outside: &[(u16, SocketAddr)],
    ) -> Vm {
        let (setup, socket) = (&self.fleet.setup, format!("{name}.tpm/socket"));
        run(setup.program("cp").args(["-r", "tpm", &format!("{name}.tpm")])).success();
        let mut swtpm = setup.program("swtpm");
        swtpm.args(["socket", "--tpm2", "--tpmstate", &format!("dir={name}.tpm"), "--ctrl"]);
        swtpm.arg(format!("type=unixio,path={socket}"));
        let tpm = Phoenix::spawn(setup, swtpm);
        eventually("swtpm's socket", || UnixStream::connect(setup.path(&socket)).ok());

        let earlier = self.boots.replace(self.boots.get() + 1);
        let address = SocketAddr::new(self.fleet.replica(0).ip(), 7100 + earlier);
        let mut network = format!("user,restrict=on,hostfwd=tcp:{address}-{port}");
        for (port, to) in [(2002, self.time_server)].iter().chain(outside) {
            network += &format!(",guestfwd=tcp:{OUTSIDE}:{port}-cmd:socat - TCP:{to}");
        }
        let mut qemu = setup.program("sh");
        qemu.args([&format!("{image}/qemu"), "tpm", &format!("{name}.config"), data, &network]);
        qemu.args(["-monitor", &format!("unix:{name}.monitor,server=on,wait=off")]);
        qemu.env("TPM", socket).env("CPUS", "1").env("MEMORY", self.memory);
        Vm { address, name: name.into(), qemu: Phoenix::spawn(setup, qemu), _tpm: tpm }
    }

    /// The fleet's own provisioner, and what the policy of `image` accepts.
    pub fn accept(&self, image: &str, name: &str) {
        let read = |name: &str| fs::read_to_string(self.fleet.setup.path(name)).unwrap();
        self.fleet.setup.write(name, read("policy.toml") + &read(&format!("{image}/policy.toml")));
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.fleet.setup.path(name)).unwrap()).unwrap()
    }
}

impl Vm {
    /// Waits for a line of the console that holds `words`, and returns the rest of it.
    #[track_caller]
    pub fn line_after(&self, words: &str) -> String {
        self.until(words, || {
            let console = self.console();
            Some(console.split_once(words)?.1.split_once('\n')?.0.trim().to_owned())
        })
    }

    pub fn console(&self) -> String {
        self.qemu.stdout()
    }

    /// Polls for as long as the VM runs.
    #[track_caller]
    pub fn until<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            let is_running = self.qemu.process().is_running();
            if let Some(value) = probe() {
                return value;
            }
            assert!(is_running && start.elapsed() < LONGEST_WAIT, "gave up waiting for {what:?}");
            thread::sleep(Duration::from_millis(200));
        }
    }

    /// Leaves the console in `NAME.log`, and returns what the evidence in it says.
    pub fn evidence(&self) -> Value {
        let (setup, name) = (&self.qemu.setup, &self.name);
        let (evidence, policy) = (self.line_after("phoenix: evidence "), format!("{name}.seen"));
        setup.write(&format!("{name}.log"), self.console()).write("evidence", evidence);
        let line = ["evidence", "verify", "evidence", "--json", "--write-policy", &policy];
        serde_json::from_str(&setup.run(&line).success()).unwrap()
    }

    /// Presses the power button, and expects a clean end. Before that it raises an interrupt, of
    /// which the kernel must say nothing, and types SysRq's key for a reboot.
    pub fn power_off(mut self) {
        let monitor = UnixStream::connect(self.qemu.setup.path(&format!("{}.monitor", self.name)));
        let orders = b"nmi\nsendkey alt-sysrq-b\nsystem_powerdown\n";
        monitor.as_ref().unwrap().write_all(orders).unwrap();
        assert_eq!(self.line_after(" ended with status "), "0; powering off");
        let switches = "modules_disabled=1 kexec_load_disabled=1 sysrq=0 printk=0";
        assert_eq!(self.line_after("phoenix: the kernel has "), switches);
        assert_eq!(self.qemu.wait().code(), Some(0));
        assert!(
            !["panicked", "cannot load", "NMI "].iter().any(|words| self.console().contains(words))
        );
    }
}
