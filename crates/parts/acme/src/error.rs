//! Why an attempt failed. The words are for the site's owner, and may quote the CA.

use instant_acme::Problem;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    /// Another kind of challenge may still succeed.
    #[error("{0}")]
    Validation(String),
    #[error("the CA refuses: {}", describe(.0))]
    Refused(Problem),
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// `kind` is the last part of an error type in RFC 8555, 6.7.
    pub(crate) fn is(&self, kind: &str) -> bool {
        matches!(self, Self::Refused(problem) if kind_of(problem) == kind)
    }
}

fn kind_of(problem: &Problem) -> &str {
    problem.r#type.as_deref().and_then(|urn| urn.rsplit(':').next()).unwrap_or("no reason")
}

pub(crate) fn describe(problem: &Problem) -> String {
    let whole = format!("{} ({})", problem.detail.as_deref().unwrap_or_default(), kind_of(problem));
    problem.subproblems.iter().fold(whole, |text, part| format!("{text}; {part}"))
}

impl From<instant_acme::Error> for Error {
    fn from(error: instant_acme::Error) -> Self {
        match error {
            instant_acme::Error::Api(problem) => Self::Refused(problem),
            instant_acme::Error::Json(error) => error.into(),
            other => Self::Other(other.to_string()),
        }
    }
}

/// Without serde's words, which can quote the reply of a server that is no CA at all.
impl From<serde_json::Error> for Error {
    fn from(_: serde_json::Error) -> Self {
        "the CA's reply is not ACME".into()
    }
}

impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self::Other(format!("cannot make a key or a request: {error}"))
    }
}

impl From<String> for Error {
    fn from(cause: String) -> Self {
        Self::Other(cause)
    }
}

impl From<&str> for Error {
    fn from(cause: &str) -> Self {
        Self::Other(cause.to_owned())
    }
}
