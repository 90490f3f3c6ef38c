//! One module a command.

pub(crate) mod check;
pub(crate) mod doctor;
pub(crate) mod evidence;
pub(crate) mod owner;
pub(crate) mod site;
pub(crate) mod timeserver;
pub(crate) mod trust;
pub(crate) mod up;
pub(crate) mod verify;
pub(crate) mod waf;
