//! `phoenix volume check`, `accept` and `resize`.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use disk::Protection;
use fsserver::{Files, Findings, Kind, ROOT, Usage};
use notation::printable;
use serde::Serialize;

use super::progress::Progress;
use super::server::Server;
use super::{Place, size_of_blocks};
use crate::failure::Failure;
use crate::members::fsserver::orders::{Check, Checked, Purpose, Resize};
use crate::output::{print, print_json, shell_path};
use crate::state::State;

#[derive(Serialize)]
struct Report {
    sound: bool,
    protection: Protection,
    size: u64,
    used: u64,
    folders: u64,
    files: u64,
    damaged_blocks: u64,
    damaged_files: Vec<String>,
}

pub(super) async fn check(volume: &Place, json: bool, state: &State) -> Result<(), Failure> {
    let mut server = Server::start(volume, Purpose::Read, state).await?;
    server.warn(state);
    let report = examine(&mut server).await;
    let damaged =
        server.failure("the volume is damaged; a read of each damaged block gives an I/O error");
    let report = server.finish(report).await?;
    if json {
        print_json(&report)?;
    } else if report.sound {
        let Report { protection, folders, files, .. } = report;
        let (name, [used, size]) =
            (shell_path(&volume.path), [report.used, report.size].map(notation::Size));
        print(format!(
            "{name} is sound: {protection}, {used} of {size} used, folders: {folders}, files: {files}"
        ));
    } else {
        print(format!("damaged blocks: {}", report.damaged_blocks));
        report.damaged_files.iter().for_each(|path| print(format!("damaged: {}", printable(path))));
    }
    if report.sound { Ok(()) } else { Err(damaged) }
}

pub(super) async fn accept(volume: &Place, state: &State) -> Result<(), Failure> {
    let server = Server::start(volume, Purpose::Accept, state).await?;
    let others = match server.opened.protection {
        Protection::Vericrypt | Protection::Verity => "every other copy is refused from now on",
        Protection::Crypt | Protection::Plain => "under its protection, older copies still open",
    };
    server.finish(Ok(())).await?;
    print(format!("accepted {}: {others}", shell_path(&volume.path)));
    Ok(())
}

pub(super) async fn resize(volume: &Place, blocks: u64, state: &State) -> Result<(), Failure> {
    let server = Server::start(volume, Purpose::Write, state).await?;
    let Usage { blocks: old, available, .. } = server.opened.usage;
    let resized = if server.opened.is_read_only {
        Err(server.failure("a read-only volume never changes"))
    } else if blocks < old - available {
        let least = size_of_blocks((old - available).next_multiple_of(256));
        Err(server.failure(format!("its files do not fit; they need {least}")))
    } else {
        server.order(&Resize(blocks)).await
    };
    let usage = server.finish(resized).await?;
    let [size, free] = [usage.blocks, usage.available].map(size_of_blocks);
    print(format!("resized {} to {size}, of which {free} is free", shell_path(&volume.path)));
    Ok(())
}

async fn examine(server: &mut Server) -> Result<Report, Failure> {
    let Findings { folders, files, damaged_blocks, damaged_files } = {
        let (mut check, mut progress) = (pin!(server.order(&Check)), Progress::new("checked"));
        loop {
            match tokio::time::timeout(Duration::from_millis(250), &mut check).await {
                Ok(findings) => break findings?,
                Err(_) => progress.show(size_of_blocks(server.order(&Checked).await?).0),
            }
        }
    };
    let usage = server.opened.usage;
    Ok(Report {
        sound: damaged_blocks == 0,
        protection: server.opened.protection,
        size: size_of_blocks(usage.blocks).0,
        used: size_of_blocks(usage.blocks - usage.free).0,
        folders,
        files,
        damaged_blocks,
        damaged_files: server.with_files(move |files| paths_of(files, damaged_files)).await?,
    })
}

/// One name of each of these inodes.
fn paths_of(files: &mut impl Files, mut inodes: BTreeSet<u64>) -> Result<Vec<String>, Failure> {
    let (mut paths, mut waiting) = (Vec::new(), vec![(ROOT, String::new())]);
    while let Some((folder, path)) = waiting.pop().filter(|_| !inodes.is_empty()) {
        for entry in files.entries(folder)? {
            let path = format!("{path}/{}", String::from_utf8_lossy(&entry.name));
            if entry.kind == Kind::Folder {
                waiting.push((entry.inode, path));
            } else if inodes.remove(&entry.inode) {
                paths.push(path);
            }
        }
    }
    paths.sort();
    Ok(paths)
}
