//! Handlers that run another handler: after the interceptors that may wait, or inside its call's span.
//!
//! A worker wraps its routes once, as it starts. So a server that has neither pays nothing for them.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};

use super::Context;
use super::router::{Handler, Handling};
use crate::Result;
use crate::guard::{Guarded, guard};
use crate::session::Borrowing;

pub(crate) type AsyncInterceptor = Box<dyn Fn(Rc<Context>) -> Guarded<Result<()>>>;

/// Makes a handler that first awaits each of `interceptors`.
pub(super) fn after_all(interceptors: Rc<[AsyncInterceptor]>, inner: Handler) -> Handler {
    let inner = Rc::new(inner);
    Handler::Async(Box::new(move |cx| {
        let mut handling = Guarded::new(intercept(interceptors.clone(), inner.clone(), cx.clone()));
        let _ = Pin::new(&mut handling).poll(&mut task::Context::from_waker(Waker::noop()))?;
        cx.outcome.take().map_or(Ok(Some(handling)), |outcome| outcome.map(|()| None))
    }))
}

async fn intercept(interceptors: Rc<[AsyncInterceptor]>, inner: Rc<Handler>, cx: Rc<Context>) {
    // Only this first poll is inside the scope in which arguments find their loans.
    let loans = Borrowing::current().map(|borrowing| (borrowing.hold(), borrowing));
    for interceptor in interceptors.iter() {
        if let Err(refusal) = interceptor(cx.clone()).await.and_then(|verdict| verdict) {
            return cx.outcome.set(Some(Err(refusal.with_may_have_run(false))));
        }
    }
    let opens_now = cx.streaming.as_ref().filter(|_| !cx.method.may_fail_to_open);
    opens_now.inspect(|streaming| streaming.opens_late.set(false));

    let (arguments, decoding) =
        (cx.arguments.message(), loans.map(|(_hold, borrowing)| borrowing.enter()));
    let started = arguments.share_during(|| match &*inner {
        Handler::Plain(handler) => {
            handler(Some(&cx), arguments.bytes, &mut cx.reply.borrow_mut()).map(|()| None)
        }
        Handler::Async(handler) => handler(&cx),
    });
    drop(decoding);
    match started {
        Ok(Some(handling)) => {
            opens_now.inspect(|_| cx.answer_opening(None));
            forward_panic(&cx, handling.await);
        }
        ended => cx.outcome.set(Some(ended.map(drop))),
    }
}

/// The task of a handler ends by itself only in a panic. Any other outcome is in its context.
fn forward_panic(cx: &Context, end: Result<()>) {
    cx.outcome.set(Some(end));
}

/// Makes a handler whose code runs inside the trace that an interceptor has given its call.
pub(super) fn in_trace(inner: Handler) -> Handler {
    match inner {
        Handler::Plain(inner) => Handler::Plain(Box::new(move |cx, arguments, reply| {
            let traced = cx.expect("an intercepted call has a context");
            guard(|| within(traced, || inner(cx, arguments, reply)))?
        })),
        Handler::Async(inner) => Handler::Async(Box::new(move |cx| {
            let started = guard(|| within(cx, || inner(cx)))??;
            Ok(started.map(|handling| keep_within(cx.clone(), handling)))
        })),
    }
}

fn keep_within(cx: Rc<Context>, mut handling: Handling) -> Handling {
    Guarded::new(poll_fn(move |task| -> Poll<()> {
        within(&cx, || Pin::new(&mut handling).poll(task)).map(|end| forward_panic(&cx, end))
    }))
}

fn within<T>(cx: &Context, code: impl FnOnce() -> T) -> T {
    let _entered = cx.trace.get().map(|trace| trace.enter());
    code()
}
