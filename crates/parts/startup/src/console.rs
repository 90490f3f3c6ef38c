//! The console shield's blocks (SCONE, section 3.3): numbered and encrypted in each direction.
//!
//! Each side opens with a [`Greeting`]. The keys depend on both nonces, so a block fits one place in
//! one conversation. A conversation that is whole ends with [`Event::Ended`].

use std::io;

use notation::{Format, FormatError};
use secret::Key;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Name;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub member: Name,
    nonce: [u8; 32],
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// The first block in each direction. From the conclave, with the signed time of its start.
    Opened(u64),
    /// This many bytes were written before all that the conclave still has.
    Forgotten(u64),
    Output(ByteBuf),
    Error(ByteBuf),
    Input(ByteBuf),
    InputEnded,
    /// The program's exit status.
    Ended(u8),
}

/// One direction of one conversation.
#[derive(Debug)]
pub struct Blocks {
    key: Key,
    next: u64,
}

#[derive(Serialize, Deserialize)]
struct Block {
    number: u64,
    ciphertext: ByteBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("block {0} was replayed")]
    Replayed(u64),
    #[error("there is a gap: block {found} came in place of block {due}")]
    Gap { due: u64, found: u64 },
    #[error("block {0} was changed, or is from another owner, conclave or conversation")]
    Forged(u64),
    #[error("the stream was cut before its end")]
    Cut,
    #[error(transparent)]
    Format(#[from] FormatError),
}

/// The most output or input in one event.
pub const MOST_BYTES: usize = 16 * 1024;
const FRAME: Format = Format::new("console frame", 1);
const EVENT: Format = Format::new("console event", 1);
const LONGEST_FRAME: usize = MOST_BYTES + 1024;

impl Greeting {
    pub fn new(member: Name) -> Self {
        Self { member, nonce: secret::random() }
    }

    pub async fn send(&self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        send(to, self).await
    }

    pub async fn receive(from: &mut (impl AsyncRead + Unpin)) -> Result<Self, Fault> {
        receive(from).await
    }
}

impl Blocks {
    /// Those from the conclave, and those to it.
    pub fn pair(console: &Key, owner: &Greeting, conclave: &Greeting) -> [Self; 2] {
        let context = [owner.member.as_bytes(), &owner.nonce, &conclave.nonce];
        ["phoenix console output", "phoenix console input"]
            .map(|label| Self { key: console.derive(label, &context), next: 0 })
    }

    pub async fn send(
        &mut self,
        to: &mut (impl AsyncWrite + Unpin),
        event: &Event,
    ) -> io::Result<()> {
        let number = self.next;
        self.next += 1;
        let ciphertext = self.key.encrypt(&number.to_be_bytes(), &EVENT.encode(event)).into();
        send(to, &Block { number, ciphertext }).await
    }

    pub async fn receive(&mut self, from: &mut (impl AsyncRead + Unpin)) -> Result<Event, Fault> {
        let (Block { number, ciphertext }, due) = (receive(from).await?, self.next);
        let event = self.key.decrypt(&number.to_be_bytes(), &ciphertext);
        let event = event.map_err(|_| Fault::Forged(due))?;
        match number.cmp(&due) {
            std::cmp::Ordering::Less => return Err(Fault::Replayed(number)),
            std::cmp::Ordering::Greater => return Err(Fault::Gap { due, found: number }),
            std::cmp::Ordering::Equal => self.next += 1,
        }
        Ok(EVENT.decode(event.expose())?)
    }
}

/// The version comes before the length, so that it is the first byte of a file too.
async fn send(to: &mut (impl AsyncWrite + Unpin), value: &impl Serialize) -> io::Result<()> {
    let mut frame = FRAME.encode(value);
    let length = u16::try_from(frame.len() - 1).map_err(io::Error::other)?;
    frame.splice(1..1, length.to_be_bytes());
    to.write_all(&frame).await
}

async fn receive<T: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> Result<T, Fault> {
    let mut head = [0; 3];
    from.read_exact(&mut head).await.map_err(|_| Fault::Cut)?;
    FRAME.body(&head)?;
    let length = usize::from(u16::from_be_bytes([head[1], head[2]]));
    let mut frame = vec![head[0]; 1 + length.min(LONGEST_FRAME)];
    from.read_exact(&mut frame[1..]).await.map_err(|_| Fault::Cut)?;
    Ok(FRAME.decode(&frame)?)
}

/// What a program reads and writes is secret.
impl std::fmt::Debug for Event {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Event(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_replay_a_gap_a_cut_a_reflection_and_an_older_conversation_are_each_noticed() {
        let (key, greeting) = (Key::generate(), || Greeting::new("db".parse().unwrap()));
        let (owner, conclave) = (greeting(), greeting());
        let ([mut output, _], mut blocks) = (Blocks::pair(&key, &owner, &conclave), Vec::new());
        for status in 0..3 {
            let mut block = Vec::new();
            output.send(&mut block, &Event::Ended(status)).await.unwrap();
            blocks.push(block);
        }
        let fault = async |mut reader: Blocks, order: &[usize]| {
            let bytes: Vec<u8> = order.iter().flat_map(|&at| blocks[at].clone()).collect();
            let (mut rest, mut read) = (&bytes[..], 0);
            loop {
                match reader.receive(&mut rest).await {
                    Ok(event) => assert_eq!(event, Event::Ended(read)),
                    Err(fault) => return (read, fault),
                }
                read += 1;
            }
        };
        let reader =
            |owner, side| Blocks::pair(&key, owner, &conclave).into_iter().nth(side).unwrap();
        assert!(matches!(fault(reader(&owner, 0), &[0, 1, 2]).await, (3, Fault::Cut)));
        assert!(matches!(fault(reader(&owner, 0), &[0, 1, 1]).await, (2, Fault::Replayed(1))));
        assert!(matches!(
            fault(reader(&owner, 0), &[0, 2]).await,
            (1, Fault::Gap { due: 1, found: 2 })
        ));
        assert!(matches!(fault(reader(&owner, 1), &[0]).await, (0, Fault::Forged(0))));
        assert!(matches!(fault(reader(&greeting(), 0), &[0]).await, (0, Fault::Forged(0))));
    }
}
