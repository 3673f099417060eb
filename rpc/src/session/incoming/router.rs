//! Finds the handler for a method. Each is wrapped so that a panic fails only its own call.

use std::cell::Cell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{self, Poll, Waker};
use std::{iter, mem};

use super::Context;
use crate::guard::{Guarded, guard_handler};
use crate::method::{Method, MethodId, Shape};
use crate::stats::Sampler;
use crate::wire::Tag;
use crate::{Error, ErrorKind, Result};

/// A server stub that [`service`](crate::service) generated. Do not implement it by hand.
pub trait Service: 'static {
    #[doc(hidden)]
    fn register(self, router: &mut Router);
}

/// A service that a closure registers.
pub struct Registration<F>(pub F);

impl<F: FnOnce(&mut Router) + 'static> Service for Registration<F> {
    fn register(self, router: &mut Router) {
        self.0(router);
    }
}

/// The task of an `async fn` handler that has had to wait. After each poll, look for the handler's
/// outcome in its context.
pub(super) type Handling = Guarded<()>;

/// Decodes the arguments, calls the user's method, and appends its result to the reply.
pub(super) enum Handler {
    /// A plain `fn`, which is given the arguments and the reply.
    Plain(Box<PlainHandler>),
    /// An `async fn`, which finds both in its context. It returns its task if it has to wait.
    Async(Box<AsyncHandler>),
}

pub(super) type PlainHandler = dyn Fn(Option<&Context>, &[u8], &mut Vec<u8>) -> Result<()>;
pub(super) type AsyncHandler = dyn Fn(&Rc<Context>) -> Result<Option<Handling>>;

pub(super) struct Route {
    pub id: MethodId,
    /// The tag of its requests.
    pub tag: Tag,
    /// Equal to `tag` if the method is unary and needs no context. Otherwise it matches no request's tag.
    pub bare_tag: u32,
    pub method: &'static Method,
    pub handler: Handler,
    pub sampler: Sampler,
    /// Whether the handler or an interceptor needs a context.
    pub uses_context: bool,
    /// Whether the handler runs to completion.
    pub is_protected: bool,
    /// The next route in its bucket.
    next: Option<Box<Route>>,
}

/// Collects the methods of a worker's services.
#[derive(Default)]
pub struct Router {
    routes: Vec<Route>,
    #[cfg(feature = "reflection")]
    pub(crate) reflected: Vec<crate::method::Reflected>,
}

impl Router {
    fn add(&mut self, method: &'static Method, mut handler: Handler) -> &mut Route {
        method.warn_if_uncarried();
        if let Err(refusal) = method.callable_id() {
            handler = Handler::Plain(Box::new(move |_, _, _| Err(refusal.clone())));
        }
        self.routes.push(Route {
            id: method.id(),
            tag: method.tag,
            bare_tag: u32::MAX,
            next: None,
            method,
            handler,
            sampler: Sampler::new(method),
            uses_context: true,
            is_protected: false,
        });
        self.routes.last_mut().expect("it was just added")
    }

    /// Adds a plain `fn`. Its stub is given a context if it `uses_context`.
    pub fn add_plain<S: 'static>(
        &mut self,
        method: &'static Method,
        service: &Rc<S>,
        uses_context: bool,
        stub: impl Fn(&S, Option<&Context>, &[u8], &mut Vec<u8>) -> Result<()> + 'static,
    ) {
        let service = service.clone();
        let handler = move |cx: Option<&Context>, arguments: &[u8], reply: &mut Vec<u8>| {
            guard_handler(|| stub(&service, cx, arguments, reply))?
        };
        self.add(method, Handler::Plain(Box::new(handler))).uses_context = uses_context;
    }

    /// Adds a method whose answer may have to wait.
    #[expect(
        clippy::await_holding_refcell_ref,
        reason = "the reply is its handler's until that ends"
    )]
    pub fn add_async<S: 'static>(
        &mut self,
        method: &'static Method,
        service: &Rc<S>,
        runs_to_completion: bool,
        stub: impl AsyncFn(&S, &Context, &[u8], &mut Vec<u8>) -> Result<()> + Copy + 'static,
    ) {
        // One future runs call after call, and pauses between them. So a handler that does not wait costs
        // no new future. One that does wait takes the future along.
        let (service, next) = (service.clone(), Rc::new(Cell::new(None::<Rc<Context>>)));
        let (next_call, spare) = (next.clone(), Cell::new(None));
        let new_runner = move || {
            let (service, next) = (service.clone(), next.clone());
            Box::pin(async move {
                while let Some(cx) = next.take() {
                    let (arguments, mut reply) =
                        (cx.arguments.message().bytes, cx.reply.borrow_mut());
                    cx.outcome.set(Some(stub(&service, &cx, arguments, &mut reply).await));
                    drop(reply);
                    drop(cx);
                    pause().await;
                }
            })
        };
        let handler = move |cx: &Rc<Context>| {
            let mut runner = spare.take().unwrap_or_else(&new_runner);
            next_call.set(Some(cx.clone()));
            let _ = guard_handler(|| {
                runner.as_mut().poll(&mut task::Context::from_waker(Waker::noop()))
            })?;
            let Some(outcome) = cx.outcome.take() else { return Ok(Some(Guarded::pinned(runner))) };
            spare.set(Some(runner));
            outcome.map(|()| None)
        };
        self.add(method, Handler::Async(Box::new(handler))).is_protected = runs_to_completion;
    }

    /// Puts each handler through `wrap`. It fails if two methods would share an id.
    pub(super) fn finish(
        mut self,
        is_intercepted: bool,
        wrap: impl Fn(Handler) -> Handler,
    ) -> Result<Routes> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidSettings, message));
        self.routes.sort_by_key(|route| route.method.id());
        for pair in self.routes.windows(2) {
            let (a, b) = (pair[0].method, pair[1].method);
            if (a.service, a.name) == (b.service, b.name) {
                let cure = "add each service once, under its own name";
                return invalid(format!("`{a}` is served twice; {cure}"));
            }
            if a.id().names() == b.id().names() {
                return invalid(format!(
                    "the names of `{a}` and `{b}` have the same hash; rename one"
                ));
            }
        }
        let mut routes = Routes([const { None }; BUCKETS]);
        for mut route in self.routes {
            route.uses_context |= is_intercepted;
            route.handler = wrap(route.handler);
            if route.method.shape == Shape::Unary && !route.uses_context {
                route.bare_tag = route.tag.into();
            }
            let bucket = &mut routes.0[Routes::bucket(route.id)];
            *bucket = Some(Box::new(Route { next: bucket.take(), ..route }));
        }
        Ok(routes)
    }
}

/// Ends the current poll, and goes on in the next.
fn pause() -> impl Future<Output = ()> {
    let mut has_paused = false;
    poll_fn(
        move |_| if mem::replace(&mut has_paused, true) { Poll::Ready(()) } else { Poll::Pending },
    )
}

/// One for each value of a byte, so that finding one takes no check.
const BUCKETS: usize = 256;

/// A hash table with chains. An id is its own hash.
pub(super) struct Routes([Option<Box<Route>>; BUCKETS]);

impl Routes {
    #[inline]
    fn bucket(method: MethodId) -> usize {
        method.names() as usize % BUCKETS
    }

    #[inline]
    pub fn get(&self, method: MethodId) -> Option<&Route> {
        let mut route = self.0[Self::bucket(method)].as_deref()?;
        while route.id != method {
            route = route.next.as_deref()?;
        }
        Some(route)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Route> {
        self.0
            .iter()
            .flat_map(|first| iter::successors(first.as_deref(), |route| route.next.as_deref()))
    }

    /// Tells why a request has no route: its method is here with another schema, or the error says what is unknown.
    #[cold]
    pub fn explain_miss(&self, method: MethodId) -> Result<&'static Method> {
        if let Some(route) = self.iter().find(|route| route.id.names() == method.names()) {
            Ok(route.method)
        } else if self.iter().any(|route| route.id.service() == method.service()) {
            let message = "the server's service has no such method; is the server older?";
            Err(Error::new(ErrorKind::UnknownMethod, message))
        } else {
            let message = "the server has no such service; check the address, or add the service";
            Err(Error::new(ErrorKind::UnknownService, message))
        }
    }
}
