//! Finds the handler for a method. Each is wrapped so that a panic fails only its own call.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};

use super::Context;
use crate::guard::{Guarded, guard};
use crate::method::{Method, MethodId};
use crate::runtime::{Activity, Buffer, Runtime};
use crate::stats::Sampler;
use crate::wire::{Message, Request};
use crate::{Error, ErrorKind, Result};

/// A server stub that [`service`](crate::service) generated. Do not implement it by hand.
pub trait Service: 'static {
    #[doc(hidden)]
    fn register(self, router: &mut Router);
}

/// What an `async fn` handler ends with: its arguments, its reply and its outcome.
type Exchange = (Buffer, Buffer, Result<()>);

pub(super) type Handling = Guarded<Exchange>;

/// A handler that has run as far as it can without waiting.
pub(super) enum Started {
    /// It has the reply, and the outcome.
    Ended(Buffer, Result<()>),
    Waiting(Handling),
}

/// Decodes the arguments, calls the user's method, and appends its result to the reply.
type Handler = dyn Fn(&Runtime, &Rc<Context>, Message<'_>, Buffer) -> Started;

pub(super) struct Route {
    id: MethodId,
    pub method: &'static Method,
    pub handler: Box<Handler>,
    pub sampler: Sampler,
    /// Whether the handler may outlive its packet.
    pub may_wait: bool,
    /// Whether anything can read the context's metadata and deadline.
    pub uses_context: bool,
    /// Whether the handler runs to completion.
    pub is_protected: bool,
}

/// Collects the methods of a worker's services.
#[derive(Default)]
pub struct Router {
    routes: Vec<Route>,
    #[cfg(feature = "reflection")]
    pub(crate) reflected: Vec<crate::method::Reflected>,
}

/// Takes the outcome of an `async fn` apart, and recycles its arguments.
#[inline]
pub(super) fn unpack(runtime: &Runtime, ended: Result<Exchange>) -> (Buffer, Result<()>) {
    match ended {
        Ok((arguments, reply, outcome)) => {
            runtime.buffers.give(arguments);
            (reply, outcome)
        }
        Err(panic) => (runtime.buffers.take(), Err(panic)),
    }
}

impl Router {
    fn add(&mut self, method: &'static Method, mut handler: Box<Handler>) -> &mut Route {
        method.warn_if_uncarried();
        if let Err(refusal) = method.callable_id() {
            handler = Box::new(move |_, _, _, reply| Started::Ended(reply, Err(refusal.clone())));
        }
        self.routes.push(Route {
            id: method.id(),
            method,
            handler,
            sampler: Sampler::new(method),
            may_wait: false,
            uses_context: true,
            is_protected: false,
        });
        self.routes.last_mut().expect("it was just added")
    }

    /// Adds a plain `fn`.
    pub fn add_plain<S: 'static>(
        &mut self,
        method: &'static Method,
        service: &Rc<S>,
        uses_context: bool,
        stub: impl Fn(&S, &Context, &[u8], &mut Vec<u8>) -> Result<()> + 'static,
    ) {
        let service = service.clone();
        let handler =
            move |_: &Runtime, cx: &Rc<Context>, arguments: Message<'_>, mut reply: Buffer| {
                let outcome = guard(|| stub(&service, cx, arguments.bytes, &mut reply));
                Started::Ended(reply, outcome.and_then(|outcome| outcome))
            };
        self.add(method, Box::new(handler)).uses_context = uses_context;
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
        let handler = move |runtime: &Runtime,
                            cx: &Rc<Context>,
                            arguments: Message<'_>,
                            mut reply: Buffer| {
            let (service, cx, arguments) =
                (service.clone(), cx.clone(), runtime.buffers.keep(arguments));
            let mut future = pin_in(spare.take(), async move {
                let outcome = stub(&service, &cx, arguments.message().bytes, &mut reply).await;
                (arguments, reply, outcome)
            });
            let _restore = runtime.begin(Activity::Task);
            let ended =
                match guard(|| future.as_mut().poll(&mut task::Context::from_waker(Waker::noop())))
                {
                    Ok(Poll::Pending) => return Started::Waiting(Guarded::pinned(future)),
                    Ok(Poll::Ready(ended)) => {
                        spare.set(Some(future));
                        Ok(ended)
                    }
                    Err(panic) => Err(panic),
                };
            let (reply, outcome) = unpack(runtime, ended);
            Started::Ended(reply, outcome)
        };
        let route = self.add(method, Box::new(handler));
        (route.may_wait, route.is_protected) = (true, runs_to_completion);
    }

    /// Fails if two methods would share an id.
    pub(super) fn finish(mut self, is_intercepted: bool) -> Result<Routes> {
        let invalid = |message| Error::new(ErrorKind::InvalidSettings, message);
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
            let (uses_context, place) =
                (route.uses_context || is_intercepted, routes.place(route.id));
            routes.0[place] = Some(Route { uses_context, ..route });
        }
        Ok(routes)
    }
}

#[inline]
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
    Unknown(Error),
    /// The method is here with another schema.
    Mismatch(&'static Method),
}

/// An open-addressed table, at most half full, whose length is a power of two. An id is its own hash.
pub(super) struct Routes(Box<[Option<Route>]>);

impl Routes {
    /// Where the method is, or would be.
    #[inline]
    fn place(&self, method: MethodId) -> usize {
        let mask = self.0.len() - 1;
        let mut place = method.names() as usize & mask;
        while self.0[place].as_ref().is_some_and(|route| route.id != method) {
            place = (place + 1) & mask;
        }
        place
    }

    #[inline]
    pub fn get(&self, method: MethodId) -> Option<&Route> {
        self.0[self.place(method)].as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Route> {
        self.0.iter().flatten()
    }

    #[inline]
    pub fn find(&self, request: &Request<'_>) -> Option<&Route> {
        let fits = |route: &&Route| {
            (route.method.shape, route.method.codec as u8) == (request.shape, request.codec)
        };
        self.get(request.method).filter(fits)
    }

    #[cold]
    pub fn explain_miss(&self, method: MethodId) -> Miss {
        if let Some(route) = self.iter().find(|route| route.id.names() == method.names()) {
            Miss::Mismatch(route.method)
        } else if self.iter().any(|route| route.id.service() == method.service()) {
            let message = "the server's service has no such method; is the server older?";
            Miss::Unknown(Error::new(ErrorKind::UnknownMethod, message))
        } else {
            let message = "the server has no such service; check the address, or add the service";
            Miss::Unknown(Error::new(ErrorKind::UnknownService, message))
        }
    }
}
