//! One module a command.

pub(crate) mod check;
pub(crate) mod trust;
pub(crate) mod up;
