//! SCONE's asynchronous system calls, on io_uring: many tasks on one thread share a pair of queues
//! with the kernel. A task that makes a call yields, and resumes when the reply is there.
//!
//! The kernel never sees a task's own memory. Bytes are copied out to a buffer of the ring's and
//! back in from it, and a reply counts only if it answers a waiting call and fits what was asked.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::task::{Context, Poll, Waker};

use io_uring::register::Restriction;
use io_uring::types::{Fixed, FsyncFlags};
use io_uring::{IoUring, opcode, squeue};

use super::moved;

/// Queues for one file, and for one thread at a time.
pub struct Ring {
    queues: RefCell<IoUring>,
    polled: bool,
    /// [`Lane::BYTES`] for each lane. No reference to it is ever made.
    buffers: NonNull<[u8]>,
    calls: Calls,
}

// SAFETY: the buffers are this ring's alone, and belong to no thread.
unsafe impl Send for Ring {}

/// One task's use of a ring. It has one call under way at most.
#[derive(Debug)]
pub struct Lane<'a> {
    ring: &'a Ring,
    index: usize,
}

#[derive(Debug)]
struct Calls([Cell<Call>; Ring::LANES]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Call {
    Idle,
    Waiting,
    Answered(i32),
}

/// How long the kernel's thread polls after the last call, in milliseconds.
const IDLE: u32 = 10;
/// How often we look for a polled reply before we sleep: some tens of microseconds.
const SPINS: u32 = 2000;
const FILE: Fixed = Fixed(0);

impl Ring {
    /// How many tasks run at once.
    pub const LANES: usize = 64;

    /// Makes `count` rings. If they are `polled`, one thread of the kernel serves them all.
    ///
    /// seccomp does not see what goes through a ring, so each is restricted to reading, writing
    /// and syncing this one file.
    pub fn group(file: &File, count: usize, polled: bool) -> io::Result<Vec<Self>> {
        let mut rings: Vec<Self> = Vec::new();
        for _ in 0..count {
            let mut builder = IoUring::builder();
            builder.setup_r_disabled().dontfork();
            if polled {
                builder.setup_sqpoll(IDLE);
                if let Some(first) = rings.first() {
                    builder.setup_attach_wq(first.queues.borrow().as_raw_fd());
                }
            }
            // A polling thread answers calls before it frees their entries, so a lane may need two.
            let queues: IoUring = builder.build(narrow(2 * Self::LANES))?;
            queues.submitter().register_files(&[file.as_raw_fd()])?;
            queues.submitter().register_restrictions(&mut [
                Restriction::sqe_op(opcode::Read::CODE),
                Restriction::sqe_op(opcode::Write::CODE),
                Restriction::sqe_op(opcode::Fsync::CODE),
                Restriction::sqe_flags_required(squeue::Flags::FIXED_FILE.bits()),
            ])?;
            queues.submitter().register_enable_rings()?;
            let buffers = NonNull::from(vec![0; Self::LANES * Lane::BYTES].leak());
            rings.push(Self { queues: RefCell::new(queues), polled, buffers, calls: Calls::new() });
        }
        Ok(rings)
    }

    /// Runs a task for each item, [`LANES`](Self::LANES) at a time, until all are done or one
    /// fails. A task may wait for nothing but its lane.
    pub fn run<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        task: impl AsyncFn(&mut Lane<'_>, T) -> io::Result<()>,
    ) -> io::Result<()> {
        if !self.calls.are_idle() {
            return Err(io::Error::other("its queue broke earlier"));
        }
        let (ring, task, mut items) = (&*self, &task, items.into_iter().fuse());
        let start =
            |index, item| Box::pin(async move { task(&mut Lane { ring, index }, item).await });
        let mut tasks: Vec<_> =
            (0..Self::LANES).zip(&mut items).map(|(index, item)| start(index, item)).collect();
        let (mut ready, mut running): (Vec<_>, _) = ((0..tasks.len()).rev().collect(), tasks.len());
        let (mut context, mut outcome) = (Context::from_waker(Waker::noop()), Ok(()));
        loop {
            while let Some(index) = ready.pop() {
                let polled = tasks[index].as_mut().poll(&mut context);
                if polled.is_pending() != (ring.calls.0[index].get() == Call::Waiting) {
                    return Err(io::Error::other("a task did not wait for its own call"));
                }
                let Poll::Ready(result) = polled else { continue };
                outcome = outcome.and(result);
                match outcome.is_ok().then(|| items.next()).flatten() {
                    Some(item) => {
                        tasks[index] = start(index, item);
                        ready.push(index);
                    }
                    None => running -= 1,
                }
            }
            if running == 0 {
                return outcome;
            }
            ring.exchange(&mut ready)?;
        }
    }

    /// Hands over the calls that are queued, and waits for a reply.
    fn exchange(&self, ready: &mut Vec<usize>) -> io::Result<()> {
        let mut queues = self.queues.borrow_mut();
        let mut spins = if self.polled { SPINS } else { 0 };
        while ready.is_empty() {
            match queues.submit_and_wait(usize::from(spins == 0)) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            for reply in queues.completion() {
                ready.push(self.calls.answer(reply.user_data(), reply.result())?);
            }
            spins = spins.saturating_sub(1);
            std::hint::spin_loop();
        }
        ready.reverse();
        Ok(())
    }
}

impl Lane<'_> {
    /// The most that one call moves.
    pub const BYTES: usize = 128 << 10;

    /// Fills all of `into`.
    pub async fn read(&mut self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        while done < into.len() {
            let (buffer, asked) = (self.buffer()?, Self::BYTES.min(into.len() - done));
            let call = opcode::Read::new(FILE, buffer, narrow(asked)).offset(offset + done as u64);
            let count = moved(self.call(call.build()).await?, asked)?;
            // SAFETY: the call is over, and `count` is within both the buffer and `into`.
            unsafe { buffer.copy_to_nonoverlapping(into[done..].as_mut_ptr(), count) };
            done += count;
        }
        Ok(())
    }

    /// Writes all of `bytes`.
    pub async fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            let (buffer, asked) = (self.buffer()?, Self::BYTES.min(bytes.len() - done));
            // SAFETY: no call is using the buffer, and `asked` is within both it and `bytes`.
            unsafe { buffer.copy_from_nonoverlapping(bytes[done..].as_ptr(), asked) };
            let call = opcode::Write::new(FILE, buffer, narrow(asked)).offset(offset + done as u64);
            done += moved(self.call(call.build()).await?, asked)?;
        }
        Ok(())
    }

    /// As `fdatasync`.
    pub async fn sync(&mut self) -> io::Result<()> {
        self.buffer()?;
        let call = opcode::Fsync::new(FILE).flags(FsyncFlags::DATASYNC);
        moved(self.call(call.build()).await?, 0).map(drop)
    }

    /// Fails if a call that was given up may still be using it.
    fn buffer(&self) -> io::Result<*mut u8> {
        match self.ring.calls.0[self.index].get() {
            Call::Idle => {
                Ok(self.ring.buffers.as_ptr().cast::<u8>().wrapping_add(self.index * Self::BYTES))
            }
            _ => Err(io::Error::other("a task gave up a call")),
        }
    }

    async fn call(&mut self, entry: squeue::Entry) -> io::Result<usize> {
        let (state, entry) = (&self.ring.calls.0[self.index], entry.user_data(self.index as u64));
        // SAFETY: the entry names only this lane's buffer, which is neither touched nor freed
        // until the call is answered.
        let pushed = unsafe { self.ring.queues.borrow_mut().submission().push(&entry) };
        pushed.map_err(|_| io::Error::other("it does not take calls from the queue"))?;
        state.set(Call::Waiting);
        let answer = |_: &mut Context| match state.get() {
            Call::Answered(result) => Poll::Ready(result),
            _ => Poll::Pending,
        };
        let result = std::future::poll_fn(answer).await;
        state.set(Call::Idle);
        usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(result.saturating_neg()))
    }
}

impl Calls {
    fn new() -> Self {
        Self([const { Cell::new(Call::Idle) }; Ring::LANES])
    }

    fn are_idle(&self) -> bool {
        self.0.iter().all(|call| call.get() == Call::Idle)
    }

    /// Returns the lane that the reply is for.
    fn answer(&self, lane: u64, result: i32) -> io::Result<usize> {
        let index = usize::try_from(lane).unwrap_or(usize::MAX);
        let call = self.0.get(index).filter(|call| call.get() == Call::Waiting);
        let call = call.ok_or_else(|| io::Error::other("it answered a call that was not made"))?;
        call.set(Call::Answered(result));
        Ok(index)
    }
}

fn narrow(length: usize) -> u32 {
    u32::try_from(length).expect("lanes are few and small")
}

impl Drop for Ring {
    fn drop(&mut self) {
        // After a broken run the kernel may still write to the buffers, so they are left to it.
        if self.calls.are_idle() {
            // SAFETY: they came from a `Vec` with no spare room, and no call is using them.
            drop(unsafe { Box::from_raw(self.buffers.as_ptr()) });
        }
    }
}

impl std::fmt::Debug for Ring {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ring").field("polled", &self.polled).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_counts_once_and_only_for_a_call_that_waits() {
        let calls = Calls::new();
        calls.0[3].set(Call::Waiting);
        for stray in [2, 64, 1 << 32 | 3, u64::MAX] {
            assert!(calls.answer(stray, 0).is_err());
        }
        assert_eq!(calls.answer(3, 512).unwrap(), 3);
        assert!(calls.answer(3, 4096).is_err());
        assert_eq!(calls.0[3].get(), Call::Answered(512));
    }

    #[test]
    fn a_count_beyond_what_was_asked_is_refused() {
        assert_eq!(moved(4096, 4096).unwrap(), 4096);
        assert!(moved(4097, 4096).is_err() && moved(1, 0).is_err());
        assert_eq!(moved(0, 1).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn a_lane_finds_room_in_a_polled_queue_as_soon_as_it_is_answered() {
        let file = tempfile::tempfile().unwrap();
        std::io::Write::write_all(&mut &file, b"a").unwrap();
        let Some(mut ring) = crate::tests::with_uring(Ring::group(&file, 1, true)) else { return };
        assert!(ring[0].queues.get_mut().submission().capacity() >= 2 * Ring::LANES);
        ring[0].run(0..20_000, async |lane, _| lane.read(0, &mut [0]).await).unwrap();
    }

    #[test]
    fn a_ring_reaches_no_other_file_and_no_other_call() {
        let (file, other) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        let Some(mut ring) = crate::tests::with_uring(Ring::group(&file, 1, false)) else { return };
        let other = io_uring::types::Fd(other.as_raw_fd());
        for entry in [opcode::Fsync::new(other).build(), opcode::Fallocate::new(FILE, 1).build()] {
            let ran = ring[0].run([entry], async |lane, entry| lane.call(entry).await.map(drop));
            assert_eq!(ran.unwrap_err().kind(), io::ErrorKind::PermissionDenied);
        }
        ring[0].run([()], async |lane, ()| lane.sync().await).unwrap();
    }
}
