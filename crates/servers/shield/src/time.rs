//! The programs' clock: a page that `clock.c` reads, and that follows signed time.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use clock::Clock;
use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::time::{ClockId, clock_gettime};

pub(crate) const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/clock.so"));

/// Nanoseconds from the monotonic clock to the date.
#[derive(Clone, Copy)]
pub(crate) struct Offset(&'static AtomicI64);

const CHECK: Duration = Duration::from_secs(1);
/// Signed time is known to within seconds, and programs do not expect their clock to jitter.
const TOLERANCE: u64 = 2_000_000_000;

impl Offset {
    #[allow(unsafe_code)]
    pub(crate) fn create(path: &Path, clock: &Clock) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create_new(true).open(path)?;
        file.set_len(8)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, page-aligned and never unmapped, and others only read the file.
        let offset = Self(unsafe {
            AtomicI64::from_ptr(
                mmap(std::ptr::null_mut(), 8, access, MapFlags::SHARED, &file, 0)?.cast(),
            )
        });
        offset.0.store(
            nanoseconds(ClockId::Realtime) - nanoseconds(ClockId::Monotonic),
            Ordering::Relaxed,
        );
        offset.correct(clock);
        Ok(offset)
    }

    pub(crate) async fn follow(self, clock: Clock) -> ! {
        loop {
            tokio::time::sleep(CHECK).await;
            self.correct(&clock);
        }
    }

    fn correct(self, clock: &Clock) {
        let date = clock.now().as_millis().saturating_mul(1_000_000).cast_signed();
        let right = date - nanoseconds(ClockId::Monotonic);
        if right.abs_diff(self.0.load(Ordering::Relaxed)) > TOLERANCE {
            self.0.store(right, Ordering::Relaxed);
        }
    }
}

fn nanoseconds(id: ClockId) -> i64 {
    let now = clock_gettime(id);
    now.tv_sec.saturating_mul(1_000_000_000).saturating_add(now.tv_nsec)
}
