//! The identity of a method.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use once_cell::race::OnceBox;

use spinrpc_transport::engine::log;

use crate::codec::{Codec, needs_self_describing};
use crate::schema::{Findings, Schema};
use crate::{Error, ErrorKind, Result};

/// A method of a service, under its names on the wire. It prints as `Service.method`.
pub struct Method {
    pub(crate) service: &'static str,
    pub(crate) name: &'static str,
    pub(crate) shape: Shape,
    pub(crate) codec: Codec,
    /// The two above, as the first bytes of a request that has no trailer.
    pub(crate) tag: u16,
    pub(crate) is_idempotent: bool,
    /// Whether its stream opens only once the handler has returned that.
    pub(crate) may_fail_to_open: bool,
    describe: fn(&mut Schema),
    /// Its types can be traced only at run time. No thread waits for another to do that, since a forked
    /// child would wait for ever.
    identity: OnceBox<Identity>,
    /// A copy of its id, once it is known to be callable, and zero until then.
    callable_id: AtomicU64,
}

struct Identity {
    id: MethodId,
    types: Findings,
}

/// What the macro knows of a method.
#[cfg(feature = "reflection")]
pub struct Reflected {
    /// The method.
    pub method: &'static Method,
    /// What follows the name in Rust, without the parameters that a client does not pass.
    pub signature: &'static str,
    /// The doc comments of the service, and of the method.
    pub docs: [&'static str; 2],
    /// The names of its arguments on the wire.
    pub arguments: &'static [&'static str],
    /// Appends a request, given a value or none for each of those.
    pub encode: fn(
        &[crate::codec::json::Argument<'_>],
        &mut Vec<u8>,
    ) -> Result<(), crate::codec::CodecError>,
    /// Makes JSON of a result.
    pub decode: fn(&[u8]) -> Result<String, crate::codec::CodecError>,
}

/// How a method is called. Its number is the kind of its request's frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// A request, and its reply.
    Unary = 1,
    /// A message, whose sender does not wait for it to be handled.
    OneWay = 7,
    /// No method of the user's: it is answered once the one-way messages before it are.
    Flush = 8,
    /// A request that opens a stream.
    Stream = 9,
}

impl Shape {
    /// As a schema has it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Shape::Unary | Shape::Flush => "unary",
            Shape::OneWay => "one-way",
            Shape::Stream => "stream",
        }
    }
}

pub(crate) static FLUSH: Method =
    Method::new("spinrpc", "flush", Shape::Flush, Codec::Bincode, |_| {});

/// What a worker answers by itself. One of the first release fails it as unknown, which proves as much.
pub(crate) static PING: Method =
    Method::new("spinrpc", "ping", Shape::Unary, Codec::Bincode, |_| {}).idempotent();
/// What reads an export. It is never sent.
pub(crate) static READ: Method =
    Method::new("spinrpc", "read", Shape::Unary, Codec::Bincode, |_| {});

/// What asks a shared connection whether it is connected. It is never sent.
pub(crate) static READY: Method =
    Method::new("spinrpc", "ready", Shape::Flush, Codec::Bincode, |_| {});

/// Hashes of the service's name (16 bits), of both names (24), and of the schema (24). So checking the
/// types costs a call nothing, and a server can tell which of the three it does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MethodId(pub u64);

impl Method {
    #[doc(hidden)]
    pub const fn new(
        service: &'static str,
        name: &'static str,
        shape: Shape,
        codec: Codec,
        describe: fn(&mut Schema),
    ) -> Self {
        Self {
            service,
            name,
            shape,
            codec,
            tag: u16::from_le_bytes([shape as u8, codec as u8]),
            is_idempotent: false,
            may_fail_to_open: false,
            describe,
            identity: OnceBox::new(),
            callable_id: AtomicU64::new(0),
        }
    }

    #[doc(hidden)]
    pub const fn idempotent(mut self) -> Self {
        self.is_idempotent = true;
        self
    }

    #[doc(hidden)]
    pub const fn may_fail_to_open(mut self) -> Self {
        self.may_fail_to_open = true;
        self
    }

    /// Whether a client's interceptors see its calls.
    pub(crate) fn is_intercepted(&self) -> bool {
        self.shape != Shape::Flush && !std::ptr::eq(self, &PING)
    }

    /// For a method whose types only the server has.
    #[cfg(feature = "reflection")]
    pub(crate) fn with_id(self, id: MethodId) -> Self {
        Self {
            identity: OnceBox::with_value(Box::new(Identity { id, types: Findings::default() })),
            ..self
        }
    }

    /// The name of its service.
    pub fn service(&self) -> &'static str {
        self.service
    }

    /// Its own name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    #[inline]
    pub(crate) fn id(&self) -> MethodId {
        self.identity().id
    }

    pub(crate) fn schema(&self) -> &str {
        &self.identity().types.text
    }

    /// Its id. It fails if the codec can carry no value of the result, so that a call would be in vain.
    #[inline]
    pub(crate) fn callable_id(&self) -> Result<MethodId> {
        match self.callable_id.load(Relaxed) {
            0 => self.find_callable_id(),
            id => Ok(MethodId(id)),
        }
    }

    #[cold]
    fn find_callable_id(&self) -> Result<MethodId> {
        let Identity { id, types } = self.identity();
        if let Some(rust_type) = types.uncarried_result {
            let why = needs_self_describing(rust_type);
            let message = format!("no result could be returned: {why}");
            return Err(Error::new(ErrorKind::BadReply, message));
        }
        self.callable_id.store(id.0, Relaxed);
        Ok(*id)
    }

    /// Tells `tracing` if its codec cannot carry some values of its types.
    pub(crate) fn warn_if_uncarried(&self) {
        if let Some((place, rust_type)) = &self.identity().types.uncarried_part {
            let why = needs_self_describing(rust_type);
            log!(warn, "{self}: calls that have a value in `{place}` will fail: {why}");
        }
    }

    #[inline]
    fn identity(&self) -> &Identity {
        self.identity.get_or_init(|| {
            let types = Schema::of(self.shape.name(), self.codec == Codec::Bincode, self.describe);
            if let Some(place) = types.text.lines().find_map(|line| line.strip_suffix(": unknown")) {
                log!(warn, "{self}: the type of `{place}` cannot be traced, so a change to it goes unnoticed");
            }
            let id = hash(self.service, 16) << 48
                | hash(&self.to_string(), 24) << 24
                | hash(&types.text, 24);
            Box::new(Identity { id: MethodId(id), types })
        })
    }
}

impl MethodId {
    pub fn service(self) -> u64 {
        self.0 >> 48
    }

    pub fn names(self) -> u64 {
        self.0 >> 24
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.service, self.name)
    }
}

impl fmt::Debug for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Method({self})")
    }
}

/// FNV-1a of 64 bits, with its upper half folded into the lower, cut to `bits`.
fn hash(text: &str, bits: u32) -> u64 {
    let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    (hash ^ hash >> 32) & ((1 << bits) - 1)
}
