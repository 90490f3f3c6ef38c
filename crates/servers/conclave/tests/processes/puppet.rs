//! A member that does what the test tells it over its listener.

use std::net::ToSocketAddrs;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, io};

use channel::{Attester, Call, serve};
use clock::Time;
use manifest::Role;
use notation::Size;
use notation::file::{self, Readers};
use phoenix_conclave::Member;
use rustix::process::{self, Pid, Resource};
use secret::Digest;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

#[derive(Serialize, Deserialize)]
pub(crate) enum Do {
    Pid,
    InitPid,
    Settings,
    /// Returns the callee's process id, and the role that it took this member for.
    Call(Role),
    /// Returns the identity and the role in this member's evidence.
    Attest,
    SealingKey,
    Hardening,
    Read(String),
    Write(String),
    Run,
    Signal(i32),
    Dial(String),
    DialUnix(String),
    Panic(String),
    AwaitStop,
    Exit,
}

impl Call for Do {
    const METHOD: &str = "do";
    type Reply = String;
}

pub(crate) const LIMIT: Size = Size::kib(64);

/// The settings "fail" and "linger" make it fail at once, and stay until told to exit.
pub(crate) fn work(member: Member) -> io::Result<()> {
    let settings = member.setup().settings.clone();
    if settings == b"fail" {
        return Err(io::Error::other("told to fail"));
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::from_std(member.setup().listeners("test")?.remove(0))?;
        member.ready();
        loop {
            tokio::select! {
                _ = member.stopping() => break,
                (role, mut link) = member.accept() => {
                    _ = link.write_all(format!("{} {role}", std::process::id()).as_bytes()).await;
                }
                Ok((stream, _)) = listener.accept() => {
                    let member = member.clone();
                    tokio::spawn(serve(stream, LIMIT, move |request| {
                        let member = member.clone();
                        request.answer(|task| async { obey(member, task).await.map_err(|error| error.to_string()) })
                    }));
                }
            }
        }
        drop(listener);
        if settings == b"linger" {
            tokio::time::sleep(Duration::from_secs(120)).await;
        }
        Ok(())
    })
}

async fn obey(
    member: Member,
    task: Do,
) -> Result<String, Box<dyn std::error::Error + Send + Sync>> {
    let done = |()| "done".to_owned();
    Ok(match task {
        Do::Pid => std::process::id().to_string(),
        Do::InitPid => std::os::unix::process::parent_id().to_string(),
        Do::Settings => String::from_utf8(member.setup().settings.clone())?,
        Do::Call(role) => {
            let mut answer = String::new();
            member.connect(role).await?.read_to_string(&mut answer).await?;
            answer
        }
        Do::Attest => {
            let claims = member.attest(Digest::of(b"")).await?.verify(Time::EPOCH)?;
            let role =
                Role::ALL.into_iter().find(|role| claims.report_data.has_role(role.as_str()));
            format!("{} {}", claims.identity, role.ok_or("no role")?)
        }
        Do::SealingKey => {
            Digest::of(member.sealing_key().await?.ok_or("none")?.expose()).to_string()
        }
        Do::Hardening => {
            let files = process::getrlimit(Resource::Nofile);
            format!(
                "{} variables, {:?}, core {:?}, all files {}, {} cores",
                std::env::vars_os().count(),
                process::dumpable_behavior()?,
                process::getrlimit(Resource::Core).maximum,
                files.current == files.maximum,
                std::thread::available_parallelism()?,
            )
        }
        Do::Read(path) => fs::read_to_string(path)?,
        Do::Write(path) => file::replace(path.as_ref(), b"written", Readers::User).map(done)?,
        Do::Run => std::process::Command::new("/proc/self/exe").arg("--list").status()?.to_string(),
        Do::Signal(pid) => process::test_kill_process(Pid::from_raw(pid).unwrap()).map(done)?,
        Do::Dial(name) => {
            let addresses = tokio::task::spawn_blocking(move || name.to_socket_addrs()).await??;
            TcpStream::connect(addresses.as_slice()).await.map(drop).map(done)?
        }
        Do::DialUnix(path) => UnixStream::connect(path).map(drop).map(done)?,
        Do::Panic(text) => std::thread::spawn(move || panic!("{text}")).join().is_err().to_string(),
        Do::AwaitStop => format!("{:?}", member.stopping().await),
        Do::Exit => std::process::exit(0),
    })
}
