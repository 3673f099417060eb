//! Finds the handler for a method. Each is wrapped so that a panic fails only its own call.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};

use super::builder::invalid;
use crate::method::{Method, MethodId, Shape};
use crate::stats::Sampler;
use crate::wire::Request;
use crate::worker::{Buffer, Guarded, guard};
use crate::{Bytes, Context, Error, ErrorKind, Result};

/// A server stub that [`service`](crate::service) generated. Do not implement it by hand.
pub trait Service: 'static {
    #[doc(hidden)]
    fn register(self, router: &mut Router);
}

/// The buffers of a call that may outlive its packet.
pub(super) struct Exchange {
    /// A copy of the arguments, unless they are `shared` with a buffer of their own.
    pub request: Buffer,
    pub shared: Option<Bytes>,
    pub reply: Buffer,
}

pub(super) type Handling = Guarded<(Exchange, Result<()>)>;

/// An `async fn` that has run as far as its first wait.
pub(super) enum Started {
    Ended(Result<(Exchange, Result<()>)>),
    Waiting(Handling),
}

type BareHandler = dyn Fn(&[u8], &mut Vec<u8>) -> Result<()>;
type PlainHandler = dyn Fn(&Context, &[u8], &mut Vec<u8>) -> Result<()>;

/// Decodes the arguments, calls the user's method, and appends its result to the reply.
pub(super) enum Handler {
    /// It needs no context.
    Bare(Box<BareHandler>),
    Plain(Box<PlainHandler>),
    Async(Box<dyn Fn(Rc<Context>, Exchange) -> Started>),
}

pub(super) struct Route {
    id: MethodId,
    pub method: &'static Method,
    pub handler: Handler,
    pub sampler: Sampler,
    /// It runs to completion.
    pub is_protected: bool,
    /// Nothing stands between a request and the handler.
    is_direct: bool,
}

/// Collects the methods of a worker's services.
#[derive(Default)]
pub struct Router {
    routes: Vec<Route>,
    #[cfg(feature = "reflection")]
    pub(crate) reflected: Vec<crate::reflection::Reflected>,
}

impl Router {
    fn add(&mut self, method: &'static Method, handler: Handler, is_protected: bool) {
        method.warn_if_uncarried();
        let handler = match method.check_result() {
            Ok(()) => handler,
            Err(refusal) => Handler::Bare(Box::new(move |_, _| Err(refusal.clone()))),
        };
        self.routes.push(Route {
            id: method.id(),
            method,
            handler,
            sampler: Sampler::new(method),
            is_protected,
            is_direct: false,
        });
    }

    /// Adds a plain `fn`.
    pub fn add_bare<S: 'static>(
        &mut self,
        method: &'static Method,
        service: &Rc<S>,
        stub: impl Fn(&S, &[u8], &mut Vec<u8>) -> Result<()> + 'static,
    ) {
        let service = service.clone();
        let handler = move |arguments: &[u8], reply: &mut Vec<u8>| {
            guard(|| stub(&service, arguments, reply))?
        };
        self.add(method, Handler::Bare(Box::new(handler)), false);
    }

    /// Adds a plain `fn` that takes its context.
    pub fn add_plain<S: 'static>(
        &mut self,
        method: &'static Method,
        service: &Rc<S>,
        stub: impl Fn(&S, &Context, &[u8], &mut Vec<u8>) -> Result<()> + 'static,
    ) {
        let service = service.clone();
        let handler = move |cx: &Context, arguments: &[u8], reply: &mut Vec<u8>| {
            guard(|| stub(&service, cx, arguments, reply))?
        };
        self.add(method, Handler::Plain(Box::new(handler)), false);
    }

    /// Adds a method whose answer may have to wait.
    pub fn add_async<S: 'static>(
        &mut self,
        method: &'static Method,
        service: &Rc<S>,
        runs_to_completion: bool,
        stub: impl AsyncFn(&S, &Context, &[u8], &mut Vec<u8>) -> Result<()> + Copy + 'static,
    ) {
        // The place of a future that did not have to wait serves the next.
        let (service, spare) = (service.clone(), Cell::new(None));
        let handler = move |cx: Rc<Context>, mut exchange: Exchange| {
            let service = service.clone();
            let mut future = pin_in(spare.take(), async move {
                let arguments = exchange.shared.as_deref().unwrap_or(&exchange.request);
                let outcome = stub(&service, &cx, arguments, &mut exchange.reply).await;
                (exchange, outcome)
            });
            match guard(|| future.as_mut().poll(&mut task::Context::from_waker(Waker::noop()))) {
                Ok(Poll::Ready(ended)) => {
                    spare.set(Some(future));
                    Started::Ended(Ok(ended))
                }
                Ok(Poll::Pending) => Started::Waiting(Guarded::pinned(future)),
                Err(panic) => Started::Ended(Err(panic)),
            }
        };
        self.add(method, Handler::Async(Box::new(handler)), runs_to_completion);
    }

    /// Fails if two methods would share an id.
    pub(super) fn finish(mut self, is_intercepted: bool) -> Result<Routes> {
        self.routes.sort_by_key(|route| route.method.id());
        for pair in self.routes.windows(2) {
            let (a, b) = (pair[0].method, pair[1].method);
            if (a.service, a.name) == (b.service, b.name) {
                return Err(invalid(format!(
                    "`{a}` is served twice; add each service once, under its own name"
                )));
            }
            if a.id().names() == b.id().names() {
                return Err(invalid(format!(
                    "the names of `{a}` and `{b}` have the same hash; rename one"
                )));
            }
        }
        let mut routes =
            Routes((0..(2 * self.routes.len()).next_power_of_two()).map(|_| None).collect());
        for route in self.routes {
            let (is_direct, place) =
                (!is_intercepted && route.method.shape == Shape::Unary, routes.place(route.id));
            routes.0[place] = Some(Route { is_direct, ..route });
        }
        Ok(routes)
    }
}

#[inline(always)]
fn pin_in<F>(place: Option<Pin<Box<F>>>, future: F) -> Pin<Box<F>> {
    match place {
        Some(mut place) => {
            place.set(future);
            place
        }
        None => Box::pin(future),
    }
}

/// Why a request has no route.
pub(super) enum Miss {
    Refused(Error),
    /// The method is here with another schema.
    Mismatch(&'static Method),
}

/// An open-addressed table, at most half full, whose length is a power of two. An id is its own hash.
pub(super) struct Routes(Box<[Option<Route>]>);

impl Routes {
    /// Where the method is, or would be.
    #[inline(always)]
    fn place(&self, method: MethodId) -> usize {
        let mask = self.0.len() - 1;
        let mut place = method.names() as usize & mask;
        while self.0[place].as_ref().is_some_and(|route| route.id != method) {
            place = (place + 1) & mask;
        }
        place
    }

    #[inline(always)]
    pub fn get(&self, method: MethodId) -> Option<&Route> {
        self.0[self.place(method)].as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Route> {
        self.0.iter().flatten()
    }

    /// The route of a unary request, if nothing stands between that and its handler.
    #[inline(always)]
    pub fn find_direct(&self, request: &Request) -> Option<&Route> {
        self.get(request.method)
            .filter(|route| route.is_direct && request.codec == route.method.codec as u8)
    }

    pub fn find(&self, request: &Request) -> Result<&Route, Miss> {
        let fits = |route: &&Route| {
            (route.method.shape, route.method.codec as u8) == (request.shape, request.codec)
        };
        self.get(request.method).filter(fits).ok_or_else(|| self.miss(request.method))
    }

    #[cold]
    fn miss(&self, method: MethodId) -> Miss {
        if let Some(route) = self.iter().find(|route| route.id.names() == method.names()) {
            return Miss::Mismatch(route.method);
        }
        Miss::Refused(match self.iter().any(|route| route.id.service() == method.service()) {
            true => Error::new(
                ErrorKind::UnknownMethod,
                "the server's service has no such method; is the server older?",
            ),
            false => Error::new(
                ErrorKind::UnknownService,
                "the server has no such service; check the address, or add the service",
            ),
        })
    }
}
