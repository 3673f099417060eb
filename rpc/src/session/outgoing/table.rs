//! A connection's unfinished calls: their ids, their deadlines and the call window.
//!
//! An id is in use while the caller wants its answer, and also while the server owes one. So a late
//! reply never meets another call.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use spinrpc_transport::engine::{Nanos, Time};

use super::listener::Listener;
use super::lost::{Epoch, LostMessages};
use crate::method::Shape;
use crate::runtime::Buffer;
use crate::wire::{CallId, CallWindow, offence};
use crate::{Error, ErrorKind, Method, Result};

#[derive(Default)]
pub(super) struct Table {
    /// By id.
    slots: Vec<CallSlot>,
    free: Vec<CallId>,
    pub limit: CallWindow,
    in_flight: CallWindow,
    /// The requests that have not been sent, by their places.
    waiting_for_window: BTreeMap<u64, (CallId, Buffer)>,
    last_place: u64,
    lost: LostMessages,
    /// The listeners that have news. The session tells them once it has let go of the table.
    pub to_notify: VecDeque<Listener>,
}

/// It is free once its request is settled and its caller has gone.
struct CallSlot {
    method: &'static Method,
    request: Request,
    has_caller: bool,
    /// The first outcome stands.
    outcome: Option<Result<Buffer>>,
    listener: Option<Listener>,
    deadline: Time,
    timeout: Nanos,
    epoch: Epoch,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Request {
    Waiting {
        place: u64,
    },
    Sent {
        bytes: usize,
    },
    /// Answered, or never sent.
    Settled,
}

impl Table {
    /// Takes an id. [`Table::begin`] must follow.
    #[inline]
    pub fn take_id(&mut self, method: &'static Method) -> CallId {
        self.free.pop().unwrap_or_else(|| self.grow(method))
    }

    #[cold]
    fn grow(&mut self, method: &'static Method) -> CallId {
        self.slots.push(CallSlot {
            method,
            request: Request::Settled,
            has_caller: false,
            outcome: None,
            listener: None,
            deadline: Time::NEVER,
            timeout: Nanos(0),
            epoch: 0,
        });
        self.slots.len() as CallId - 1
    }

    /// Whether a new request may be sent now.
    #[inline]
    pub fn admits(&self, bytes: usize) -> bool {
        !self.has_unsent() && self.in_flight.has_room(self.limit, bytes)
    }

    /// Fills in a call's slot. It must then be [charged](Table::charge) or [queued](Table::queue).
    #[inline]
    pub fn begin(&mut self, call: CallId, method: &'static Method, timeout: Nanos, deadline: Time) {
        let slot = &mut self.slots[call as usize];
        debug_assert!(slot.is_free() && slot.outcome.is_none() && slot.listener.is_none());
        (slot.method, slot.has_caller, slot.timeout, slot.deadline) =
            (method, true, timeout, deadline);
        if method.shape != Shape::Unary {
            slot.epoch = self.lost.epoch();
            if method.shape == Shape::Flush {
                self.lost.end_epoch();
            }
        }
    }

    /// Counts a request that is sent in the window.
    #[inline]
    pub fn charge(&mut self, call: CallId, bytes: usize) {
        debug_assert!(self.in_flight.has_room(self.limit, bytes));
        self.slots[call as usize].request = Request::Sent { bytes };
        self.in_flight = self.in_flight.plus(bytes);
    }

    /// Makes a request wait behind the others.
    pub fn queue(&mut self, call: CallId, request: Buffer) {
        self.last_place += 1;
        self.slots[call as usize].request = Request::Waiting { place: self.last_place };
        self.waiting_for_window.insert(self.last_place, (call, request));
    }

    #[inline]
    pub fn calls_in_flight(&self) -> usize {
        self.in_flight.calls
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.waiting_for_window.is_empty()
    }

    /// Charges the first request that waits, if it now fits, and returns it with the time that it has left.
    pub fn admit_next(
        &mut self,
        now_for: impl Fn(Time) -> Time,
    ) -> Option<(CallId, Buffer, Nanos)> {
        let first = self.waiting_for_window.first_entry()?;
        let fits = self.in_flight.has_room(self.limit, first.get().1.len());
        let (call, request) = fits.then(|| first.remove())?;
        self.charge(call, request.len());
        let slot = &mut self.slots[call as usize];
        if slot.method.shape == Shape::OneWay {
            self.to_notify.extend(slot.listener.take());
        }
        Some((call, request, slot.deadline.nanos_since(now_for(slot.deadline)).min(slot.timeout)))
    }

    /// Ends a unary call that has been sent and has no outcome, for a caller that reads the reply now.
    /// Returns whether the call was such a one.
    #[inline]
    pub fn finish(&mut self, call: CallId) -> bool {
        let slot = &mut self.slots[call as usize];
        let (Request::Sent { bytes }, None, None) = (slot.request, &slot.outcome, &slot.listener)
        else {
            return false;
        };
        (slot.request, slot.has_caller) = (Request::Settled, false);
        self.in_flight = self.in_flight.minus(bytes);
        self.free.push(call);
        true
    }

    /// Takes the server's answer, and gives its buffer back if nobody wants it.
    #[inline]
    pub fn answer(&mut self, call: CallId, mut answer: Result<Buffer>) -> Result<Option<Buffer>> {
        let Some(slot @ &mut CallSlot { request: Request::Sent { bytes }, .. }) =
            self.slots.get_mut(call as usize)
        else {
            return Err(not_made());
        };
        self.in_flight = self.in_flight.minus(bytes);
        slot.request = Request::Settled;
        if slot.method.shape != Shape::Unary {
            answer = slot.account(answer, &mut self.lost);
        }
        if slot.is_waiting() {
            slot.resolve(answer, &mut self.to_notify);
            return Ok(None);
        }
        if !slot.has_caller {
            self.free.push(call);
        }
        Ok(answer.ok())
    }

    #[inline]
    pub fn is_ready(&self, call: CallId) -> bool {
        self.slots[call as usize].outcome.is_some()
    }

    /// Takes the outcome, if the call has one. That ends the caller's use of the id.
    #[inline]
    pub fn take(&mut self, call: CallId) -> Option<Result<Buffer>> {
        let slot = &mut self.slots[call as usize];
        let outcome = slot.outcome.take()?;
        slot.has_caller = false;
        if slot.request == Request::Settled {
            self.free.push(call);
        }
        Some(outcome)
    }

    pub fn method(&self, call: CallId) -> Result<&'static Method> {
        Ok(self.slots.get(call as usize).ok_or_else(not_made)?.method)
    }

    pub fn is_sent_one_way(&self, call: CallId) -> bool {
        let slot = &self.slots[call as usize];
        slot.method.shape == Shape::OneWay && matches!(slot.request, Request::Sent { .. })
    }

    pub fn lift_deadline(&mut self, call: CallId) {
        self.slots[call as usize].deadline = Time::NEVER;
    }

    pub fn listener(&mut self, call: CallId) -> &mut Option<Listener> {
        debug_assert!(self.slots[call as usize].is_waiting());
        &mut self.slots[call as usize].listener
    }

    /// Ends the use of an id by a caller that does not want the outcome. Returns whether to tell the
    /// server, and the listener, which the user's code may have to drop.
    pub fn abandon(&mut self, call: CallId) -> (bool, Option<Listener>) {
        let slot = &mut self.slots[call as usize];
        let is_cancelled = slot.is_waiting() && slot.is_cancellable();
        if let Request::Waiting { place } = slot.request {
            self.waiting_for_window.remove(&place);
            slot.request = Request::Settled;
            if slot.method.shape == Shape::OneWay {
                let message = "the message was dropped while it waited for room in the call window";
                self.lost.record(
                    slot.epoch,
                    slot.method,
                    &Error::new(ErrorKind::Cancelled, message),
                );
            }
        }
        (slot.has_caller, slot.outcome) = (false, None);
        if slot.is_free() {
            self.free.push(call);
        }
        (is_cancelled, slot.listener.take())
    }

    /// Fails the calls that are overdue, and has the server told. Returns the next deadline, and
    /// whether any call failed.
    pub fn expire(&mut self, now: Time, mut cancel: impl FnMut(CallId)) -> (Time, bool) {
        let (mut next, mut has_failed_any) = (Time::NEVER, false);
        self.fail_where(|call, slot, was_sent| {
            if slot.deadline > now {
                next = next.min(slot.deadline);
                return None;
            }
            has_failed_any = true;
            if slot.is_cancellable() {
                cancel(call);
            }
            let waiting_for = if was_sent { "its reply" } else { "room in the call window" };
            let timeout = Duration::from(slot.timeout);
            let message = format!("timed out after {timeout:?} waiting for {waiting_for}");
            Some(Error::new(ErrorKind::TimedOut, message).with_may_have_run(was_sent))
        });
        (next, has_failed_any)
    }

    /// Fails the calls that were not sent, and those that were if there is a cause for them.
    pub fn fail(&mut self, unsent: &Error, sent: Option<&Error>) {
        self.fail_where(
            |_, _, was_sent| if was_sent { sent.cloned() } else { Some(unsent.clone()) },
        )
    }

    fn fail_where(&mut self, mut verdict: impl FnMut(CallId, &CallSlot, bool) -> Option<Error>) {
        for (call, slot) in (0..).zip(&mut self.slots).filter(|(_, slot)| slot.is_waiting()) {
            let was_sent = matches!(slot.request, Request::Sent { .. });
            let Some(error) = verdict(call, slot, was_sent) else { continue };
            if let Request::Waiting { place } = slot.request {
                self.waiting_for_window.remove(&place);
                slot.request = Request::Settled;
            }
            slot.resolve(Err(error), &mut self.to_notify);
        }
    }

    /// Gives back the memory that a burst has left.
    pub fn trim(&mut self) {
        debug_assert_eq!(self.free.len(), self.slots.iter().filter(|slot| slot.is_free()).count());
        debug_assert_eq!(
            self.in_flight,
            self.slots.iter().fold(CallWindow::default(), CallSlot::add_to)
        );
        let len = self.slots.iter().rposition(|slot| !slot.is_free()).map_or(0, |last| last + 1);
        self.slots.truncate(len);
        self.free.retain(|call| (*call as usize) < len);
        self.slots.shrink_to_fit();
        self.free.shrink_to_fit();
        self.to_notify.shrink_to_fit();
    }
}

#[cold]
fn not_made() -> Error {
    offence("it answered a call that was not made")
}

impl CallSlot {
    fn is_free(&self) -> bool {
        !self.has_caller && self.request == Request::Settled
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        self.has_caller && self.outcome.is_none()
    }

    /// A stream is aborted through its own id, and a one-way message that was sent stands.
    fn is_cancellable(&self) -> bool {
        self.method.shape == Shape::Unary && matches!(self.request, Request::Sent { .. })
    }

    fn add_to(window: CallWindow, slot: &Self) -> CallWindow {
        if let Request::Sent { bytes } = slot.request { window.plus(bytes) } else { window }
    }

    #[inline]
    fn resolve(&mut self, outcome: Result<Buffer>, to_notify: &mut VecDeque<Listener>) {
        self.outcome.get_or_insert(outcome);
        if self.listener.is_some() {
            to_notify.extend(self.listener.take());
        }
    }

    /// Keeps the failure of a one-way message, and gives it to the next flush.
    #[inline(never)]
    fn account(&self, answer: Result<Buffer>, lost: &mut LostMessages) -> Result<Buffer> {
        match (self.method.shape, &answer) {
            (Shape::OneWay, Err(error)) => lost.record(self.epoch, self.method, error),
            (Shape::Flush, Ok(_)) if self.is_waiting() => lost.report(self.epoch)?,
            _ => {}
        }
        answer
    }
}
