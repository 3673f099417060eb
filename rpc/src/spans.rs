//! The pair of interceptors that give each call a `tracing` span.

use std::rc::Rc;

use tracing::Span;
use tracing::field::{Empty, display};

use crate::trace::{Trace, TraceContext};
use crate::{ClientInterceptor, Context, Metadata, Method, Outcome, Result, ServerInterceptor};

/// An interceptor for either side, which gives each call a `tracing` span and carries its trace in a W3C
/// `traceparent`.
///
/// A handler runs inside its call's span, and the calls that it starts go on with its trace and its `tracestate`. A call
/// from elsewhere starts a new trace, unless it is given a `traceparent` of its own.
///
/// The span is `rpc`, at the level `info`. Its fields are `method`, `side`, `trace_id`, `span_id` and `parent_id`,
/// `peer` on a server, and `error` after a failure.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tracing;

fn span(
    parent: Option<tracing::Id>,
    side: &str,
    method: &Method,
    context: &TraceContext,
    parent_id: Option<u64>,
) -> Span {
    let hex = |id: u64| display(format!("{id:016x}"));
    tracing::info_span!(
        parent: parent,
        "rpc",
        %method,
        side = %side,
        trace_id = %format_args!("{:032x}", context.trace_id),
        span_id = hex(context.span_id),
        parent_id = parent_id.map(hex),
        peer = Empty,
        error = Empty,
    )
}

impl ClientInterceptor for Tracing {
    fn before(&self, _: &Method, metadata: &mut Metadata) -> Result<()> {
        if TraceContext::read(metadata).is_none() {
            TraceContext::child_of(TraceContext::current().as_deref()).write(metadata);
        }
        Ok(())
    }

    fn __span(&self, method: &Method, metadata: &Metadata) -> Option<Span> {
        let context = TraceContext::read(metadata)?;
        let parent = TraceContext::current().filter(|parent| parent.trace_id == context.trace_id);
        let parent_id = parent.map(|parent| parent.span_id);
        Some(span(Span::current().id(), "client", method, &context, parent_id))
    }
}

impl ServerInterceptor for Tracing {
    fn before(&self, cx: &Context) -> Result<()> {
        cx.begin_trace(|| {
            let parent = TraceContext::read(cx.metadata());
            let context = Rc::new(TraceContext::child_of(parent.as_ref()));
            let span =
                span(None, "server", cx.method(), &context, parent.map(|parent| parent.span_id));
            span.record("peer", display(cx.peer().address()));
            Trace { span, context }
        });
        Ok(())
    }

    fn after(&self, cx: &Context, outcome: &Outcome<'_>) {
        if let Some((trace, error)) = cx.trace.get().zip(outcome.error()) {
            trace.span.record("error", display(error));
        }
    }

    fn __traces(&self) -> bool {
        true
    }
}
