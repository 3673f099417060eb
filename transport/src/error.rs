//! The one error type of the transport and of the calls above it.

use std::fmt::{self, Display};
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use rustix::io::Errno;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong: a [kind](Error::kind) to match on, and a message with the cause and the cure.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    /// What was being done. It is shown in front of the message.
    context: String,
    message: String,
    /// Whether the message came from a peer, and so is escaped when it is shown.
    is_foreign: bool,
    may_have_run: bool,
    code: u32,
    metadata: Vec<(String, Vec<u8>)>,
    /// It is only ever read, so a panic cannot leave it half changed.
    source: Option<Arc<AssertUnwindSafe<Source>>>,
}

type Source = Box<dyn std::error::Error + Send + Sync>;

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The address is malformed, or cannot work on its fabric.
    InvalidAddress,
    /// A setting is out of range, or at odds with another.
    InvalidSettings,
    /// This build lacks the fabric that the address names.
    Unsupported,
    /// There is no usable RDMA device.
    NoDevice,
    /// Something else listens on the address.
    AddressInUse,
    /// Locked memory, descriptors or another local resource ran out.
    ResourceLimit,
    /// The operating system or the device failed an operation for some other reason.
    System,

    /// The host could not be found or reached.
    Unreachable,
    /// Nobody listens on the address.
    NotListening,
    /// The server refused the connection. The message has its reason.
    Refused,
    /// The peers have no version of the wire format in common.
    VersionMismatch,
    /// The server has no room for another connection.
    ServerFull,

    /// A deadline passed.
    TimedOut,
    /// One side closed the connection on purpose.
    Closed,
    /// The connection broke: the peer died, or the path or the device failed.
    ConnectionLost,
    /// The peer broke the rules of the wire format, and the connection was dropped.
    Protocol,
    /// A message is larger than one of the peers allows.
    TooLarge,

    /// The server does not serve the service that was called.
    UnknownService,
    /// The server has the service, but not the method.
    UnknownMethod,
    /// The server has the method with other types or another codec. The message says what differs.
    SchemaMismatch,
    /// Arguments or a result could not be serialized.
    Encode,
    /// The server could not decode the arguments.
    BadArguments,
    /// The client could not decode the result.
    BadReply,
    /// The handler panicked.
    Panicked,
    /// The server is shutting down.
    ShuttingDown,
    /// A handler tried to block its own worker.
    WouldDeadlock,
    /// The call or the stream was given up, by its caller or by the caller's own.
    Cancelled,
    /// The server has no room for the call now, and did not run it.
    Overloaded,
    /// An interceptor or a handler gave an [`Error::application`], which has a [code](Error::code).
    Application,

    /// A range is not within the memory or the loan that it is for.
    OutOfRange,
    /// Memory is still lent.
    Lent,
    /// A loan has ended, or was never made.
    NotLent,

    /// The TLS handshake failed: a certificate was refused, or only one side uses TLS. The message says which.
    Tls,
    /// A packet on a connection with TLS was changed, replayed, dropped or reordered on its way, and the
    /// connection was dropped.
    Tampered,
}

impl Error {
    /// An error of any kind, as for a test, or for an interceptor that sheds load with
    /// [`Overloaded`](ErrorKind::Overloaded).
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Arc::new(Details {
            kind,
            context: String::new(),
            message: message.to_string(),
            is_foreign: false,
            may_have_run: false,
            code: 0,
            metadata: Vec::new(),
            source: None,
        }))
    }

    /// An error of your own, with which an interceptor refuses a call or a handler fails one. The
    /// caller gets both the code and the message.
    pub fn application(code: u32, message: impl Display) -> Self {
        let mut error = Self::new(ErrorKind::Application, message);
        Arc::make_mut(&mut error.0).code = code;
        error
    }

    /// The code of an [`Error::application`].
    pub fn code(&self) -> Option<u32> {
        (self.0.kind == ErrorKind::Application).then_some(self.0.code)
    }

    /// Sets an entry of the metadata that goes to the caller with this error. It may have up to 64 entries,
    /// and 64 KiB of them.
    #[must_use]
    pub fn with_metadata(mut self, key: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        let (metadata, key) = (&mut Arc::make_mut(&mut self.0).metadata, key.into());
        metadata.retain(|(known, _)| *known != key);
        metadata.push((key, value.as_ref().into()));
        self
    }

    /// Sets the [source](std::error::Error::source). It stays in this process, and no peer sees it.
    #[must_use]
    pub fn with_source(
        mut self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(AssertUnwindSafe(source.into())));
        self
    }

    /// The message exactly as it was written, without the method's name in front.
    ///
    /// A peer may have put anything in it. For a terminal or a log, print the error itself: that escapes
    /// control characters, and shows the first 1,024 bytes.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The value of `key` in the error's [metadata](Self::with_metadata).
    pub fn metadata(&self, key: &str) -> Option<&[u8]> {
        self.0.metadata.iter().find(|(known, _)| known == key).map(|(_, value)| &value[..])
    }

    #[doc(hidden)]
    pub fn all_metadata(&self) -> &[(String, Vec<u8>)] {
        &self.0.metadata
    }

    /// The message as a peer is sent it. That of an application is exactly what it wrote.
    #[doc(hidden)]
    pub fn text_to_send(&self) -> String {
        let Details { kind, context, message, .. } = &*self.0;
        if *kind == ErrorKind::Application {
            message.clone()
        } else {
            format!("{context}{message}")
        }
    }

    /// Replaces the message, and what is shown in front of it.
    #[doc(hidden)]
    pub fn with_message(mut self, message: String) -> Self {
        let details = Arc::make_mut(&mut self.0);
        (details.context, details.message) = (String::new(), message);
        self
    }

    /// Marks the message as a peer's.
    #[doc(hidden)]
    pub fn foreign(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_foreign = true;
        self
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the handler of a failed call may have run. If not, the call is safe to repeat.
    ///
    /// It is `false` for errors that do not come from a call.
    pub fn may_have_run(&self) -> bool {
        self.0.may_have_run
    }

    #[doc(hidden)]
    pub fn with_may_have_run(mut self, may_have_run: bool) -> Self {
        Arc::make_mut(&mut self.0).may_have_run = may_have_run;
        self
    }

    /// Whether a failure to connect will stay until somebody changes something.
    #[doc(hidden)]
    pub fn is_lasting(&self) -> bool {
        use ErrorKind::*;
        matches!(
            self.kind(),
            InvalidAddress
                | InvalidSettings
                | Unsupported
                | Refused
                | VersionMismatch
                | Protocol
                | TooLarge
                | Tls
        )
    }

    /// Puts what was being done in front of the message.
    #[doc(hidden)]
    #[cold]
    pub fn context(mut self, doing: impl Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.context = format!("{doing}: {}", details.context);
        self
    }

    #[cold]
    pub(crate) fn protocol(offence: impl Display) -> Self {
        Self::new(ErrorKind::Protocol, format_args!("the peer broke the protocol: {offence}"))
    }

    #[cold]
    pub(crate) fn lost(cause: impl Display) -> Self {
        Self::new(ErrorKind::ConnectionLost, cause)
    }

    /// Describes a failed system call, with the cure where the error number implies one.
    pub(crate) fn os(operation: &str, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let (kind, cure) = match Errno::from_io_error(&error) {
            Some(Errno::ADDRINUSE) => {
                (ErrorKind::AddressInUse, "; stop the other listener or choose another address")
            }
            Some(Errno::MFILE | Errno::NFILE) => {
                (ErrorKind::ResourceLimit, "; raise the descriptor limit (`ulimit -n`)")
            }
            Some(Errno::NOMEM | Errno::NOBUFS) => (ErrorKind::ResourceLimit, ""),
            _ => (ErrorKind::System, ""),
        };
        Self::new(kind, format_args!("{operation} failed: {error}{cure}")).with_source(error)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { context, message, is_foreign, .. } = &*self.0;
        f.write_str(context)?;
        if *is_foreign { f.write_str(&printable(message.as_bytes())) } else { f.write_str(message) }
    }
}

/// `main` and `unwrap` print this form, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.0.source.as_ref()?.0)
    }
}

/// Its kind is [`System`](ErrorKind::System).
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(ErrorKind::System, &error).with_source(error)
    }
}

/// Makes a peer's text safe for a terminal or a log: bounded, and without control characters.
pub fn printable(text: &[u8]) -> String {
    const MAX_BYTES: usize = 1024;
    let mut safe = String::new();
    for c in String::from_utf8_lossy(&text[..text.len().min(MAX_BYTES)]).chars() {
        match c {
            '"' | '\'' | '\\' => safe.push(c),
            // After a letter, a combining mark is left alone. Most scripts of India are written with those.
            _ => safe.extend(String::from_iter(['a', c]).escape_debug().skip(1)),
        }
    }
    if text.len() > MAX_BYTES {
        safe.push('…');
    }
    safe
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_peers_text_cannot_drive_a_terminal() {
        assert_eq!(super::printable(b"it's \x1b[2J\nred"), r"it's \u{1b}[2J\nred");
        assert_eq!(super::printable(&[b'x'; 5000]), "x".repeat(1024) + "…");
        assert_eq!(super::printable("नहीं मिला \u{202e}".as_bytes()), r"नहीं मिला \u{202e}");
    }
}
