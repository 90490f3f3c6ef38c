//! Keys that sign on a PKCS#11 device.

use std::sync::{Arc, mpsc};

use accelerator::{Device, DeviceError, DeviceKey};
use protocol::keys::{Input, Refusal};
use secret::Digest;
use tokio::net::UnixListener;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use super::key_pair::KeyPair;
use super::{Keys, discreetly};

/// The link to the device's driver, and the runtime on which it runs.
#[derive(Debug)]
pub(super) struct Accelerator(Device, Handle);

/// A key whose rules name a device. It is wrapped when it is first used.
#[derive(Debug)]
pub(super) struct Offloaded {
    pinned: Digest,
    key: Arc<KeyPair>,
    wrapped: OnceCell<DeviceKey>,
}

impl Keys {
    /// Whoever connects to `drivers` is taken for the device's driver, and is not trusted. The link
    /// runs on the current runtime, whose thread must never sign.
    pub fn use_device(&self, drivers: UnixListener) {
        let drivers = Arc::new(drivers);
        let device = Device::new(move || {
            let drivers = drivers.clone();
            async move { drivers.accept().await.map(|(link, _)| link) }
        });
        let _ = self.accelerator.set(Accelerator(device, Handle::current()));
    }

    pub(super) fn accelerator(&self) -> Result<&Accelerator, Refusal> {
        let cause =
            "the key is pinned to a device, and the keyserver has no [keyserver.accelerator]";
        self.accelerator.get().ok_or_else(|| Refusal::Unavailable(cause.into()))
    }
}

impl Offloaded {
    pub(super) fn new(pinned: Digest, key: &Arc<KeyPair>) -> Arc<Self> {
        Arc::new(Self { pinned, key: key.clone(), wrapped: OnceCell::new() })
    }

    pub(super) async fn sign(
        &self,
        Accelerator(device, _): &Accelerator,
        scheme: u16,
        input: &Input,
    ) -> Result<Vec<u8>, Refusal> {
        self.sign_on(device, scheme, input).await
    }

    /// For a local caller's thread.
    pub(super) fn sign_blocking(
        self: &Arc<Self>,
        Accelerator(device, runtime): &Accelerator,
        scheme: u16,
        input: &Input,
    ) -> Result<Vec<u8>, Refusal> {
        let (this, device, (sender, signed)) = (self.clone(), device.clone(), mpsc::channel());
        let input = match input {
            Input::Message(message) => Input::Message(message.clone()),
            Input::Digest(digest) => Input::Digest(digest.clone()),
        };
        runtime.spawn(async move { sender.send(this.sign_on(&device, scheme, &input).await) });
        signed.recv().unwrap_or_else(|_| Err(Refusal::Unavailable("the keyserver stops".into())))
    }

    async fn sign_on(
        &self,
        device: &Device,
        scheme: u16,
        input: &Input,
    ) -> Result<Vec<u8>, Refusal> {
        let signed = async {
            // Asked outside the cell, or callers would wait for a silent driver one after another.
            let key = match self.wrapped.get() {
                Some(key) => key,
                None => {
                    let pinned = device.check(self.pinned).await?;
                    let wrap = async || discreetly(|| pinned.wrap(self.key.der.as_ref()));
                    self.wrapped.get_or_try_init(wrap).await?
                }
            };
            match input {
                Input::Message(message) => key.sign(scheme.into(), message).await,
                Input::Digest(digest) => key.sign_digest(scheme.into(), digest).await,
            }
        };
        signed.await.map_err(|error| match error {
            DeviceError::Scheme => Refusal::Scheme,
            error => Refusal::Unavailable(error.to_string()),
        })
    }
}
