//! A call's place in a distributed trace, as W3C Trace Context describes it.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use spinrpc_transport::engine::Host;
use tracing::Span;
use tracing::span::Entered;

use crate::Metadata;

thread_local! {
    /// That of the handler which is running on this thread.
    pub(crate) static CURRENT: RefCell<Option<Rc<TraceContext>>> = const { RefCell::new(None) };
}

/// What the keys `traceparent` and `tracestate` say. It prints as the first.
pub(crate) struct TraceContext {
    pub trace_id: u128,
    pub span_id: u64,
    flags: u8,
    state: Option<Vec<u8>>,
}

/// The trace of a call that is being served.
pub(crate) struct Trace {
    pub span: Span,
    pub context: Rc<TraceContext>,
}

/// The thread is inside a trace until this is dropped.
pub(crate) struct InTrace<'a> {
    outer: Option<Rc<TraceContext>>,
    _span: Entered<'a>,
}

fn new_id() -> u64 {
    Host::current().random().max(1)
}

impl TraceContext {
    pub fn current() -> Option<Rc<Self>> {
        CURRENT.try_with(|current| current.borrow().clone()).ok()?
    }

    /// A new span in the trace of `parent`, or the first of a new trace.
    pub fn child_of(parent: Option<&Self>) -> Self {
        let (span_id, sampled) = (new_id(), 1);
        match parent {
            Some(parent) => Self { span_id, state: parent.state.clone(), ..*parent },
            None => {
                let trace_id = u128::from(new_id()) << 64 | u128::from(new_id());
                Self { trace_id, span_id, flags: sampled, state: None }
            }
        }
    }

    /// `None` unless `metadata` has a valid `traceparent`.
    pub fn read(metadata: &Metadata) -> Option<Self> {
        let mut fields = metadata.text("traceparent")?.trim().split('-');
        let mut number = |digits: usize| {
            let is_hex = |field: &&str| {
                field.len() == digits && field.bytes().all(|byte| byte.is_ascii_hexdigit())
            };
            u128::from_str_radix(fields.next().filter(is_hex)?, 16).ok()
        };
        let (version, trace_id, span_id, flags) =
            (number(2)?, number(32)?, number(16)? as u64, number(2)? as u8);
        let state = metadata.get("tracestate").map(Vec::from);
        let is_valid = version != 0xff && trace_id != 0 && span_id != 0;
        is_valid.then_some(Self { trace_id, span_id, flags, state })
    }

    pub fn write(&self, metadata: &mut Metadata) {
        metadata.insert("traceparent", self.to_string());
        if let Some(state) = &self.state {
            metadata.insert("tracestate", state);
        }
    }
}

impl fmt::Display for TraceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace_id, self.span_id, self.flags)
    }
}

impl Trace {
    /// Enters the span, and makes this the parent of the calls that the thread starts.
    pub fn enter(&self) -> InTrace<'_> {
        InTrace { _span: self.span.enter(), outer: CURRENT.replace(Some(self.context.clone())) }
    }
}

impl Drop for InTrace<'_> {
    fn drop(&mut self) {
        CURRENT.set(self.outer.take());
    }
}
