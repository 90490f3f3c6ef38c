//! One module a command.

pub(crate) mod accelerator;
pub(crate) mod attach;
pub(crate) mod boot;
pub(crate) mod check;
pub(crate) mod conclave;
pub(crate) mod doctor;
pub(crate) mod edge;
pub(crate) mod evidence;
pub(crate) mod fleet;
pub(crate) mod image;
pub(crate) mod key;
pub(crate) mod keyserver;
pub(crate) mod manual;
pub(crate) mod memserver;
pub(crate) mod owner;
pub(crate) mod provisioner;
pub(crate) mod router;
pub(crate) mod run;
pub(crate) mod server;
pub(crate) mod site;
pub(crate) mod timeserver;
pub(crate) mod trust;
pub(crate) mod up;
pub(crate) mod verify;
pub(crate) mod volume;
pub(crate) mod waf;
