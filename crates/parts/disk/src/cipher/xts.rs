//! AES-256-XTS (IEEE 1619), which AWS-LC has but its Rust wrapper lacks.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::{NonNull, null, null_mut};

use aws_lc_sys::{
    EVP_CIPHER_CTX, EVP_CIPHER_CTX_free, EVP_CIPHER_CTX_new, EVP_CipherInit_ex, EVP_CipherUpdate,
    EVP_aes_256_xts,
};
use parking_lot::Mutex;
use secret::{Key, Secret};

pub(super) struct Xts {
    keys: Secret,
    /// Key schedules that no thread is using: to decrypt, and to encrypt.
    idle: [Mutex<Vec<Context>>; 2],
}

struct Context(NonNull<EVP_CIPHER_CTX>);

// SAFETY: a context is plain memory that belongs to no thread.
unsafe impl Send for Context {}

const SAME_DIRECTION: c_int = -1;

impl Xts {
    pub(super) fn new(data: &Key, tweak: &Key) -> Self {
        Self {
            keys: Secret::new([data.expose(), tweak.expose()].concat()),
            idle: Default::default(),
        }
    }

    pub(super) fn encrypt(&self, index: u32, block: &mut [u8]) {
        self.apply(true, index, block);
    }

    pub(super) fn decrypt(&self, index: u32, block: &mut [u8]) {
        self.apply(false, index, block);
    }

    fn apply(&self, encrypt: bool, index: u32, block: &mut [u8]) {
        let idle = &self.idle[usize::from(encrypt)];
        let context = idle.lock().pop().unwrap_or_else(|| self.context(encrypt));
        let (raw, tweak) = (context.0.as_ptr(), u128::from(index).to_le_bytes());
        let length = c_int::try_from(block.len()).expect("a block is small");
        let (bytes, mut written) = (block.as_mut_ptr(), 0);
        // SAFETY: the context is keyed and ours alone, the tweak has the 16 bytes of an IV, and
        // XTS writes exactly `length` bytes, which may be those that it reads.
        let done = unsafe {
            EVP_CipherInit_ex(raw, null(), null_mut(), null(), tweak.as_ptr(), SAME_DIRECTION) == 1
                && EVP_CipherUpdate(raw, bytes, &raw mut written, bytes, length) == 1
        };
        assert!(done && written == length, "XTS takes any block of 16 bytes or more");
        idle.lock().push(context);
    }

    fn context(&self, encrypt: bool) -> Context {
        // SAFETY: it takes no arguments.
        let context =
            Context(NonNull::new(unsafe { EVP_CIPHER_CTX_new() }).expect("out of memory"));
        let (raw, keys) = (context.0.as_ptr(), self.keys.expose().as_ptr());
        // SAFETY: the context is new, and two keys have the 64 bytes that this cipher reads.
        let keyed = unsafe {
            EVP_CipherInit_ex(raw, EVP_aes_256_xts(), null_mut(), keys, null(), encrypt.into())
        };
        assert_eq!(keyed, 1, "the two keys differ");
        context
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it came from `EVP_CIPHER_CTX_new`, and is not used again. This wipes it too.
        unsafe { EVP_CIPHER_CTX_free(self.0.as_ptr()) }
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::cipher::{AES_256, EncryptingKey, UnboundCipherKey};

    use super::*;

    /// The first 16 bytes of a unit are AES(data key, plain ^ T) ^ T, with T = AES(tweak key, n).
    #[test]
    fn it_is_xts_with_the_block_number_as_the_tweak() {
        let aes = |key: &Key, input: u128| {
            let key = EncryptingKey::ecb(UnboundCipherKey::new(&AES_256, key.expose()).unwrap());
            let mut bytes = input.to_le_bytes();
            key.unwrap().encrypt(&mut bytes).unwrap();
            u128::from_le_bytes(bytes)
        };
        let (data, tweak) = (Key::generate(), Key::generate());
        let xts = Xts::new(&data, &tweak);
        for index in [0, 1, 0x0102_0304] {
            let (mut block, mask) = ([7; crate::BLOCK], aes(&tweak, index.into()));
            xts.encrypt(index, &mut block);
            let expected = aes(&data, u128::from_le_bytes([7; 16]) ^ mask) ^ mask;
            assert_eq!(block[..16], expected.to_le_bytes());
            xts.decrypt(index, &mut block);
            assert_eq!(block, [7; crate::BLOCK]);
        }
    }
}
