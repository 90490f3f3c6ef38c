//! Threads that wait for the disk, so that workers need not. They are not the runtime's, whose
//! number has no useful bound and whose shutdown would wait for a disk that hangs.

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

const MAX_WAITING: usize = 1024;
/// After this long, the origin is the better source.
const PATIENCE: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

/// They end when this is dropped.
pub(super) struct Threads {
    jobs: mpsc::Sender<Job>,
    places: Arc<Semaphore>,
}

impl Threads {
    pub(super) fn start(name: &str, count: usize) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..count {
            let queue = queue.clone();
            let next = move || queue.lock().recv().ok();
            thread::Builder::new()
                .name(name.into())
                .spawn(|| std::iter::from_fn(next).for_each(|job| job()))?;
        }
        Ok(Self { jobs, places: Arc::new(Semaphore::new(MAX_WAITING)) })
    }

    /// `None` if too many jobs are waiting, or if this one takes too long. It may then still run.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let place = self.places.clone().try_acquire_owned().ok()?;
        let (done, result) = oneshot::channel();
        self.send(move || {
            let _ = done.send(job());
            drop(place);
        });
        tokio::time::timeout(PATIENCE, result).await.ok()?.ok()
    }

    /// For cleaning up, which is never refused: there is at most one such job for each file.
    pub(super) fn send(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.jobs.send(Box::new(job));
    }
}
