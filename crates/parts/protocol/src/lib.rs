//! What owners, provisioners, keyservers and edges say to each other.
//!
//! An owner pushes sites with the calls in [`provisioner`]. They flow from there to keyservers,
//! and on to edges, through the same [`feed`] of differences. An edge signs through [`keyserver`],
//! and its sites' [`logs`] go back the same way. Other programs use a keyserver through [`keys`].

pub mod deposit;
pub mod feed;
pub mod fleet;
pub mod keyless;
pub mod keys;
pub mod keyserver;
pub mod logs;
pub mod provisioner;
pub mod tenancy;
pub mod traffic;
pub mod visitor;

/// The largest call or reply on a link that carries sites.
pub const FRAME_LIMIT: notation::Size = notation::Size::mib(64);

/// Gives each call its method, the type of its reply, and any route that suits it.
macro_rules! calls {
    ($($call:ty = $method:literal -> $reply:ty $(| $route:ident)?,)*) => {$(
        impl channel::Call for $call {
            const METHOD: &'static str = $method;
            $(const ROUTE: channel::Route = channel::Route::$route;)?
            type Reply = $reply;
        }
    )*};
}
pub(crate) use calls;
