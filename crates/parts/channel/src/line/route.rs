//! Which way a call takes, and the user's say in that.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Socket,
    /// Sooner for short calls, at the price of a core that spins meanwhile.
    Ring,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Routing {
    /// Each kind of call takes the route that measures better for it.
    #[default]
    Auto,
    Socket,
    Ring,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a way to call; use auto, socket or ring")]
pub struct RoutingError(String);

impl Routing {
    /// The route for a kind of call that does best by `best`.
    pub fn route(self, best: Route) -> Route {
        match self {
            Self::Auto => best,
            Self::Socket => Route::Socket,
            Self::Ring => Route::Ring,
        }
    }

    const fn as_str(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Socket => "socket",
            Self::Ring => "ring",
        }
    }
}

impl FromStr for Routing {
    type Err = RoutingError;

    fn from_str(text: &str) -> Result<Self, RoutingError> {
        let known = [Self::Auto, Self::Socket, Self::Ring];
        known.into_iter().find(|it| it.as_str() == text).ok_or_else(|| RoutingError(text.into()))
    }
}

impl fmt::Display for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

notation::serde_as_text!(Routing);
