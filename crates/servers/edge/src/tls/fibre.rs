//! Lets synchronous code wait for a signature without blocking its thread.
//!
//! rustls signs in the middle of a plain function call. So that call runs on a stack of its own,
//! which is put aside while the worker awaits the keyserver and serves other connections.

use std::cell::{Cell, RefCell};
use std::io;
use std::ptr;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::certificates::Unsigned;

/// Only the pages that a handshake touches take memory.
const STACK_SIZE: usize = 512 * 1024;
const SPARE_STACKS: usize = 256;

type Signature = Option<Vec<u8>>;

thread_local! {
    /// Not null exactly while a fibre's own code runs on this thread.
    static RUNNING: Cell<*const Yielder<Signature, Unsigned>> = const { Cell::new(ptr::null()) };
    static STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// Runs `work`, and answers each of its calls to [`wait_for_signature`] with `sign`.
pub(super) async fn run<T: 'static>(
    work: impl FnOnce() -> T + 'static,
    sign: impl AsyncFn(Unsigned) -> Signature,
) -> io::Result<T> {
    let stack =
        STACKS.with_borrow_mut(Vec::pop).map_or_else(|| DefaultStack::new(STACK_SIZE), Ok)?;
    // Only a small value can be handed to a new stack.
    let work = Box::new(work);
    let mut fibre = Fibre(Some(Coroutine::with_stack(stack, move |yielder, _| {
        RUNNING.set(yielder);
        work()
    })));
    let mut signature = None;
    loop {
        match fibre.resume(signature) {
            CoroutineResult::Yield(unsigned) => signature = sign(unsigned).await,
            CoroutineResult::Return(result) => return Ok(result),
        }
    }
}

/// Gives `None` if there is no signature, or if it is not called from within [`run`].
#[expect(unsafe_code, reason = "rustls has no way to hand the yielder to its signer")]
pub(super) fn wait_for_signature(unsigned: Unsigned) -> Signature {
    let pointer = RUNNING.get();
    // SAFETY: `Fibre::resume` clears the pointer however control leaves a fibre. So one that is not
    // null was set by the fibre that is running now, and its yielder lives until that fibre ends.
    let yielder = unsafe { pointer.as_ref() }?;
    let signature = yielder.suspend(unsigned);
    RUNNING.set(pointer);
    signature
}

struct Fibre<T>(Option<Coroutine<Signature, Unsigned, T>>);

impl<T> Fibre<T> {
    fn resume(&mut self, signature: Signature) -> CoroutineResult<Unsigned, T> {
        struct Left;
        impl Drop for Left {
            fn drop(&mut self) {
                RUNNING.set(ptr::null());
            }
        }
        let _left = Left;
        self.0.as_mut().expect("it is taken only on drop").resume(signature)
    }
}

impl<T> Drop for Fibre<T> {
    fn drop(&mut self) {
        // An abandoned handshake ends by failing to sign, which is cheaper than unwinding it.
        while self.0.as_ref().is_some_and(|coroutine| !coroutine.done()) {
            self.resume(None);
        }
        let Some(coroutine) = self.0.take() else { return };
        let _ = STACKS.try_with(|stacks| {
            let mut stacks = stacks.borrow_mut();
            if stacks.len() < SPARE_STACKS {
                stacks.push(coroutine.into_stack());
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use futures_util::FutureExt;
    use rustls::SignatureScheme;

    use super::*;

    fn unsigned(byte: u8) -> Unsigned {
        Unsigned { certificate: 0, scheme: SignatureScheme::ED25519, message: vec![byte] }
    }

    #[tokio::test]
    async fn fibres_that_take_turns_each_get_their_own_answers() {
        let twice = |byte| {
            let work = move || [byte, byte + 1].map(|byte| wait_for_signature(unsigned(byte)));
            run(work, async |unsigned| {
                tokio::task::yield_now().await;
                Some(unsigned.message)
            })
        };
        let (first, second) = tokio::join!(twice(1), twice(5));
        assert_eq!(first.unwrap(), [Some(vec![1]), Some(vec![2])]);
        assert_eq!(second.unwrap(), [Some(vec![5]), Some(vec![6])]);
        assert_eq!(wait_for_signature(unsigned(0)), None);
    }

    #[test]
    fn an_abandoned_fibre_runs_to_its_end_without_a_signature() {
        let seen = Rc::new(RefCell::new(Some(vec![1])));
        let inside = seen.clone();
        let work = move || *inside.borrow_mut() = wait_for_signature(unsigned(0));
        assert!(run(work, async |_| std::future::pending().await).now_or_never().is_none());
        assert_eq!((seen.take(), Rc::strong_count(&seen)), (None, 1));
        assert!(RUNNING.get().is_null());
    }
}
