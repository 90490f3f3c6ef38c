//! The variables that rules read, and the targets that select from them.

use std::sync::Arc;

use crate::pattern::Pattern;

/// A part of a request or response that is stored once and does not change during a phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    QueryArguments,
    BodyArguments,
    ArgumentsSize,
    AuthType,
    Cookies,
    Headers,
    Method,
    Protocol,
    RequestLine,
    Uri,
    RawUri,
    Path,
    Basename,
    Query,
    ClientAddress,
    ClientPort,
    ServerName,
    ServerPort,
    UniqueId,
    Body,
    BodyLength,
    BodyError,
    BodyErrorMessage,
    BodyTooLarge,
    UrlEncodingError,
    Files,
    FileSizes,
    FilesSize,
    PartHeaders,
    PartNames,
    XmlText,
    XmlAttributes,
    StrictError,
    BoundaryQuoted,
    BoundaryWhitespace,
    DataBefore,
    DataAfter,
    HeaderFolding,
    LfLine,
    CrlfLfLines,
    MissingSemicolon,
    InvalidQuoting,
    InvalidPart,
    InvalidHeaderFolding,
    FileLimitExceeded,
    UnmatchedBoundary,
    Status,
    ResponseHeaders,
    ResponseType,
    ResponseBody,
    ResponseLength,
    ResponseTooLarge,
    Time,
    Epoch,
    Year,
    Month,
    Day,
    Weekday,
    Hour,
    Minute,
    Second,
}

impl Source {
    pub(crate) const COUNT: usize = Self::Second as usize + 1;
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sources(u64);

impl Sources {
    pub(crate) fn add(&mut self, sources: &[Source]) {
        sources.iter().for_each(|source| self.0 |= 1 << *source as u8);
    }

    #[inline]
    pub(crate) fn has(self, source: Source) -> bool {
        self.0 >> source as u8 & 1 == 1
    }

    #[inline]
    pub(crate) fn has_any(self, sources: &[Source]) -> bool {
        sources.iter().any(|source| self.has(*source))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Variable {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Stored(&'static [Source], View),
    Tx,
    BodyProcessor,
    /// The latest match in this chain, or with `all` each one.
    Matched {
        all: bool,
        names: bool,
    },
    /// A collection that outlives the request. Nothing is kept, so it is always empty.
    Empty,
    Unsupported,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum View {
    Single,
    Values,
    Names,
}

macro_rules! variables {
    ($($name:literal $view:ident $($source:ident)+;)* @ $($other:literal $kind:expr;)*) => {
        pub(crate) static VARIABLES: &[Variable] = &[
            $(Variable { name: $name, kind: Kind::Stored(&[$(Source::$source),+], View::$view) },)*
            $(Variable { name: $other, kind: $kind },)*
        ];
    };
}

variables! {
    "ARGS" Values QueryArguments BodyArguments;
    "ARGS_COMBINED_SIZE" Single ArgumentsSize;
    "ARGS_GET" Values QueryArguments;
    "ARGS_GET_NAMES" Names QueryArguments;
    "ARGS_NAMES" Names QueryArguments BodyArguments;
    "ARGS_POST" Values BodyArguments;
    "ARGS_POST_NAMES" Names BodyArguments;
    "AUTH_TYPE" Single AuthType;
    "FILES" Values Files;
    "FILES_COMBINED_SIZE" Single FilesSize;
    "FILES_NAMES" Names Files;
    "FILES_SIZES" Values FileSizes;
    "INBOUND_DATA_ERROR" Single BodyTooLarge;
    "MULTIPART_BOUNDARY_QUOTED" Single BoundaryQuoted;
    "MULTIPART_BOUNDARY_WHITESPACE" Single BoundaryWhitespace;
    "MULTIPART_CRLF_LF_LINES" Single CrlfLfLines;
    "MULTIPART_DATA_AFTER" Single DataAfter;
    "MULTIPART_DATA_BEFORE" Single DataBefore;
    "MULTIPART_FILENAME" Values Files;
    "MULTIPART_FILE_LIMIT_EXCEEDED" Single FileLimitExceeded;
    "MULTIPART_HEADER_FOLDING" Single HeaderFolding;
    "MULTIPART_INVALID_HEADER_FOLDING" Single InvalidHeaderFolding;
    "MULTIPART_INVALID_PART" Single InvalidPart;
    "MULTIPART_INVALID_QUOTING" Single InvalidQuoting;
    "MULTIPART_LF_LINE" Single LfLine;
    "MULTIPART_MISSING_SEMICOLON" Single MissingSemicolon;
    "MULTIPART_NAME" Names PartNames;
    "MULTIPART_PART_HEADERS" Values PartHeaders;
    "MULTIPART_SEMICOLON_MISSING" Single MissingSemicolon;
    "MULTIPART_STRICT_ERROR" Single StrictError;
    "MULTIPART_UNMATCHED_BOUNDARY" Single UnmatchedBoundary;
    "OUTBOUND_DATA_ERROR" Single ResponseTooLarge;
    "PATH_INFO" Single Path;
    "QUERY_STRING" Single Query;
    "REMOTE_ADDR" Single ClientAddress;
    "REMOTE_HOST" Single ClientAddress;
    "REMOTE_PORT" Single ClientPort;
    "REQBODY_ERROR" Single BodyError;
    "REQBODY_ERROR_MSG" Single BodyErrorMessage;
    "REQBODY_PROCESSOR_ERROR" Single BodyError;
    "REQBODY_PROCESSOR_ERROR_MSG" Single BodyErrorMessage;
    "REQUEST_BASENAME" Single Basename;
    "REQUEST_BODY" Single Body;
    "REQUEST_BODY_LENGTH" Single BodyLength;
    "REQUEST_COOKIES" Values Cookies;
    "REQUEST_COOKIES_NAMES" Names Cookies;
    "REQUEST_FILENAME" Single Path;
    "REQUEST_HEADERS" Values Headers;
    "REQUEST_HEADERS_NAMES" Names Headers;
    "REQUEST_LINE" Single RequestLine;
    "REQUEST_METHOD" Single Method;
    "REQUEST_PROTOCOL" Single Protocol;
    "REQUEST_URI" Single Uri;
    "REQUEST_URI_RAW" Single RawUri;
    "RESPONSE_BODY" Single ResponseBody;
    "RESPONSE_CONTENT_LENGTH" Single ResponseLength;
    "RESPONSE_CONTENT_TYPE" Single ResponseType;
    "RESPONSE_HEADERS" Values ResponseHeaders;
    "RESPONSE_HEADERS_NAMES" Names ResponseHeaders;
    "RESPONSE_PROTOCOL" Single Protocol;
    "RESPONSE_STATUS" Single Status;
    "SERVER_NAME" Single ServerName;
    "SERVER_PORT" Single ServerPort;
    "STATUS" Single Status;
    "TIME" Single Time;
    "TIME_DAY" Single Day;
    "TIME_EPOCH" Single Epoch;
    "TIME_HOUR" Single Hour;
    "TIME_MIN" Single Minute;
    "TIME_MON" Single Month;
    "TIME_SEC" Single Second;
    "TIME_WDAY" Single Weekday;
    "TIME_YEAR" Single Year;
    "UNIQUE_ID" Single UniqueId;
    "URLENCODED_ERROR" Single UrlEncodingError;
    "XML" Single XmlText;
    "XML:/*" Single XmlText;
    "XML://@*" Single XmlAttributes;
    @
    "TX" Kind::Tx;
    "REQBODY_PROCESSOR" Kind::BodyProcessor;
    "MATCHED_VAR" Kind::Matched { all: false, names: false };
    "MATCHED_VAR_NAME" Kind::Matched { all: false, names: true };
    "MATCHED_VARS" Kind::Matched { all: true, names: false };
    "MATCHED_VARS_NAMES" Kind::Matched { all: true, names: true };
    "GEO" Kind::Empty;
    "GLOBAL" Kind::Empty;
    "IP" Kind::Empty;
    "RESOURCE" Kind::Empty;
    "SESSION" Kind::Empty;
    "USER" Kind::Empty;
    "DURATION" Kind::Unsupported;
    "ENV" Kind::Unsupported;
    "FILES_TMPNAMES" Kind::Unsupported;
    "FILES_TMP_CONTENT" Kind::Unsupported;
    "FULL_REQUEST" Kind::Unsupported;
    "FULL_REQUEST_LENGTH" Kind::Unsupported;
    "HIGHEST_SEVERITY" Kind::Unsupported;
    "MODSEC_BUILD" Kind::Unsupported;
    "REMOTE_USER" Kind::Unsupported;
    "RULE" Kind::Unsupported;
    "SERVER_ADDR" Kind::Unsupported;
    "SESSIONID" Kind::Unsupported;
    "USERID" Kind::Unsupported;
    "WEBAPPID" Kind::Unsupported;
}

impl Variable {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        VARIABLES.iter().find(|variable| variable.name.eq_ignore_ascii_case(name))
    }

    /// Whether an exclusion of `other` applies to this variable.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || other.name == "XML" && self.name.starts_with("XML:")
    }

    pub(crate) fn has_keys(&self) -> bool {
        !matches!(
            self.kind,
            Kind::Stored(_, View::Single) | Kind::BodyProcessor | Kind::Matched { all: false, .. }
        )
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) variable: &'static Variable,
    pub(crate) selector: Selector,
    /// `&`: the number of values, in place of the values.
    pub(crate) count: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Selector {
    All,
    /// In lower case.
    Key(Box<[u8]>),
    /// A key of `TX`, which gets a slot when the rules are loaded.
    Slot(usize),
    Pattern(Arc<Pattern>),
}
