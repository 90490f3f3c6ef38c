//! What `bench/disk` runs: the block devices, and SCONE's comparison of ways to call `pwrite`.
//!
//! It takes a scratch folder and the MiB to put in each volume. Contenders take turns, and each
//! figure is the median of its rounds.

use std::error::Error;
use std::fs::{self, File};
use std::hint::black_box;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use phoenix_disk::{BLOCK, Disk, FolderAnchor, Host, HostFile, Io, Label, Options, Protection};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// A plain file, or a volume.
enum Device {
    File(File),
    Disk(Box<Disk>),
}

const ROUNDS: usize = 3;
const MIB: usize = 1 << 20;
const PERIOD: Duration = Duration::from_millis(150);

fn main() -> Outcome<()> {
    let mut arguments = std::env::args_os().skip(1);
    let usage = "usage: speed FOLDER MIB";
    let folder = PathBuf::from(arguments.next().ok_or(usage)?);
    let mebibytes = arguments.next().and_then(|it| it.to_str()?.parse().ok()).ok_or(usage)?;
    devices(&folder, mebibytes)?;
    calls(&folder)
}

fn devices(folder: &Path, mebibytes: u64) -> Outcome<()> {
    let mut contenders = vec![None];
    contenders.extend([Protection::Plain, Protection::Crypt].map(|it| Some((it, Io::Sync))));
    contenders
        .extend([Io::Sync, Io::Uring, Io::UringPoll].map(|io| Some((Protection::Vericrypt, io))));
    let (mut cipher, mut figures) = (Vec::new(), vec![Vec::new(); contenders.len()]);
    for _ in 0..ROUNDS {
        cipher.push(aes_gcm()?);
        for (&contender, figures) in contenders.iter().zip(&mut figures) {
            let place = folder.join("device");
            figures.push(measure(&place, contender, mebibytes)?);
            fs::remove_dir_all(place)?;
        }
    }
    println!("AES-256-GCM on 4 KiB blocks in the core's cache: {:.0} MB/s\n", median(cipher));
    println!(
        "| device | I/O | write, MB/s | read, MB/s | cold read, MB/s | random 4 KiB reads/s | synced 4 KiB writes/s |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (contender, rounds) in contenders.into_iter().zip(figures) {
        let name = contender.map_or("a file | sync".into(), |(kind, io)| format!("{kind} | {io}"));
        let cell = |at: usize| format!("{:.0}", median(rounds.iter().map(|it| it[at]).collect()));
        println!("| {name} | {} |", (0..5).map(cell).collect::<Vec<_>>().join(" | "));
    }
    Ok(())
}

fn aes_gcm() -> Outcome<f64> {
    let (key, mut block) = (LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &[0; 32])?), [0; BLOCK]);
    let blocks = rate(256, || {
        let tag = key.seal_in_place_separate_tag(Nonce::from(&[0; 12]), Aad::empty(), &mut block);
        black_box(tag?.as_ref());
        Ok(())
    });
    Ok(blocks? * BLOCK as f64 / 1e6)
}

fn measure(
    folder: &Path,
    contender: Option<(Protection, Io)>,
    mebibytes: u64,
) -> Outcome<[f64; 5]> {
    let (step, path) = ((MIB / BLOCK) as u64, folder.join("blocks"));
    let blocks = mebibytes * step;
    fs::create_dir(folder)?;
    let mut device = match contender {
        None => Device::File(File::create_new(&path)?),
        Some((protection, io)) => {
            let (host, label) = (Box::new(HostFile::create(folder, io)?), Label::new(protection));
            let anchor = Box::new(FolderAnchor::create(folder, label.id)?);
            Device::Disk(Disk::create(host, anchor, label, blocks, &Options::default())?.into())
        }
    };
    let speed =
        |start: Instant| mebibytes as f64 * MIB as f64 / 1e6 / start.elapsed().as_secs_f64();
    let (mut buffer, start) = (vec![7; MIB], Instant::now());
    (0..mebibytes).try_for_each(|at| device.write(at * step, &buffer))?;
    device.commit()?;
    let write = speed(start);
    let mut read_all = || {
        let start = Instant::now();
        (0..mebibytes).try_for_each(|at| device.read(at * step, &mut buffer)).map(|()| speed(start))
    };
    let read = read_all()?;
    rustix::fs::fadvise(File::open(path)?, 0, None, rustix::fs::Advice::DontNeed)?;
    let cold = read_all()?;
    if buffer.iter().any(|&byte| byte != 7) {
        return Err("a read gave wrong bytes".into());
    }
    let mut dice = fastrand::Rng::with_seed(0);
    let random = rate(256, || device.read(dice.u64(..blocks), &mut buffer[..BLOCK]))?;
    let synced = rate(600, || {
        device.write(dice.u64(..blocks), &buffer[..BLOCK]).and_then(|()| device.commit())
    })?;
    Ok([write, read, cold, random, synced])
}

/// SCONE's figure 14. Each thread writes to a file of its own, in the page cache.
fn calls(folder: &Path) -> Outcome<()> {
    println!(
        "\n| bytes | threads | pwrite, calls/s | sync | uring | uring-poll |\n|---|---|---|---|---|---|"
    );
    for (bytes, threads) in [(32, 1), (32, 2), (64 << 10, 1), (64 << 10, 2)] {
        let mut figures = [const { Vec::new() }; 4];
        for _ in 0..ROUNDS {
            let ways = [None, Some(Io::Sync), Some(Io::Uring), Some(Io::UringPoll)];
            for (io, figures) in ways.into_iter().zip(&mut figures) {
                figures.push(std::thread::scope(|scope| -> Outcome<f64> {
                    let all: Vec<_> = (0..threads)
                        .map(|_| scope.spawn(move || pwrite(folder, io, bytes)))
                        .collect();
                    all.into_iter().map(|it| it.join().or(Err("a thread failed"))?).sum()
                })?);
            }
        }
        let cells = figures.map(|rounds| format!("{:.0}", median(rounds)));
        println!("| {bytes} | {threads} | {} |", cells.join(" | "));
    }
    Ok(())
}

fn pwrite(folder: &Path, io: Option<Io>, bytes: usize) -> Outcome<f64> {
    let data = vec![7; bytes];
    let runs: Vec<_> = (0..512).map(|call| (call % 64 * bytes as u64, &data[..])).collect();
    let batches = match io {
        None => {
            let file = tempfile::tempfile_in(folder)?;
            rate(1, || Ok(runs.iter().try_for_each(|(at, data)| file.write_all_at(data, *at))?))
        }
        Some(io) => {
            let host = HostFile::scratch(folder, io)?;
            rate(1, || Ok(host.write(&runs)?))
        }
    };
    Ok(batches? * runs.len() as f64)
}

/// How often a second `work` runs. It looks at the clock after each `batch`.
fn rate(batch: u32, mut work: impl FnMut() -> Outcome<()>) -> Outcome<f64> {
    let (start, mut done) = (Instant::now(), 0);
    while start.elapsed() < PERIOD {
        (0..batch).try_for_each(|_| work())?;
        done += batch;
    }
    Ok(f64::from(done) / start.elapsed().as_secs_f64())
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

impl Device {
    fn read(&self, block: u64, into: &mut [u8]) -> Outcome<()> {
        match self {
            Self::File(file) => Ok(file.read_exact_at(into, block * BLOCK as u64)?),
            Self::Disk(disk) => Ok(disk.read(block, into)?),
        }
    }

    fn write(&mut self, block: u64, data: &[u8]) -> Outcome<()> {
        match self {
            Self::File(file) => Ok(file.write_all_at(data, block * BLOCK as u64)?),
            Self::Disk(disk) => Ok(disk.write(block, data)?),
        }
    }

    fn commit(&mut self) -> Outcome<()> {
        match self {
            Self::File(file) => Ok(file.sync_data()?),
            Self::Disk(disk) => Ok(disk.commit()?),
        }
    }
}
