//! A connection's unfinished calls: their ids, their deadlines and the call window.
//!
//! An id is in use while the caller wants its answer, and also while the server owes one. So a late
//! reply never meets another call.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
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
    /// The first in a list of the free slots, which ends with the id after the last slot.
    first_free: CallId,
    pub limit: CallWindow,
    in_flight: CallWindow,
    /// The requests that have not been sent, by their places.
    waiting_for_window: BTreeMap<u64, (CallId, Buffer)>,
    last_place: u64,
    lost: LostMessages,
    /// The listeners that have news. The session tells them once it has let go of the table.
    pub to_notify: VecDeque<Listener>,
}

/// It is free once its request is settled and its caller has gone. Its size is a power of two, so one
/// shift finds it.
#[repr(align(128))]
struct CallSlot {
    method: &'static Method,
    request: Request,
    /// The length of the request, once it is sent.
    bytes: usize,
    has_caller: bool,
    /// Whether it is a unary call that has been sent, whose caller wants the reply, and has no outcome and no
    /// listener. To clear this needlessly is harmless.
    is_plain: bool,
    /// The first outcome stands.
    outcome: Option<Result<Buffer>>,
    listener: Option<Listener>,
    deadline: Time,
    timeout: Nanos,
    epoch: Epoch,
    /// The next free slot, while this one is free.
    next_free: CallId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Request {
    Waiting {
        place: u64,
    },
    Sent,
    /// Answered, or never sent.
    Settled,
}

impl Table {
    /// The id that [`Table::begin`] gives the next call.
    #[inline]
    pub fn next_id(&self) -> CallId {
        self.first_free
    }

    #[cold]
    fn grow<'a>(slots: &'a mut Vec<CallSlot>, method: &'static Method) -> &'a mut CallSlot {
        slots.push(CallSlot {
            method,
            request: Request::Settled,
            bytes: 0,
            has_caller: false,
            is_plain: false,
            outcome: None,
            listener: None,
            deadline: Time::NEVER,
            timeout: Nanos(0),
            epoch: 0,
            next_free: slots.len() as CallId + 1,
        });
        slots.last_mut().expect("it was just added")
    }

    /// Whether a new request may be sent now.
    #[inline]
    pub fn admits(&self, bytes: usize) -> bool {
        !self.has_unsent() && self.in_flight.has_room(self.limit, bytes)
    }

    /// Fills in the next call's slot. Unless its request has been `sent`, with this many bytes, it
    /// must then be [queued](Table::queue).
    #[inline(always)]
    pub fn begin(
        &mut self,
        method: &'static Method,
        timeout: Nanos,
        deadline: Time,
        sent: Option<usize>,
    ) {
        let index = self.first_free as usize;
        let slot = if index < self.slots.len() {
            &mut self.slots[index]
        } else {
            Self::grow(&mut self.slots, method)
        };
        debug_assert!(slot.is_free() && slot.outcome.is_none() && slot.listener.is_none());
        self.first_free = slot.next_free;
        (slot.method, slot.has_caller, slot.timeout, slot.deadline) =
            (method, true, timeout, deadline);
        if let Some(bytes) = sent {
            slot.charge(&mut self.in_flight, bytes);
        }
        slot.is_plain = sent.is_some();
        if method.shape != Shape::Unary {
            slot.is_plain = false;
            slot.epoch = self.lost.epoch();
            if method.shape == Shape::Flush {
                self.lost.end_epoch();
            }
        }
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
        let slot = &mut self.slots[call as usize];
        slot.charge(&mut self.in_flight, request.len());
        if slot.method.shape == Shape::OneWay {
            self.to_notify.extend(slot.listener.take());
        }
        Some((call, request, slot.deadline.nanos_since(now_for(slot.deadline)).min(slot.timeout)))
    }

    /// Whether a reply to `call` may go to [`finish`](Self::finish) or [`keep_reply`](Self::keep_reply).
    #[inline(always)]
    pub fn is_plain(&self, call: CallId) -> bool {
        self.slots.get(call as usize).is_some_and(|slot| slot.is_plain)
    }

    /// Ends a plain call, for a caller that reads the reply now.
    #[inline(always)]
    pub fn finish(&mut self, call: CallId) {
        let slot = &mut self.slots[call as usize];
        debug_assert!(slot.is_plain && slot.is_waiting() && slot.listener.is_none());
        slot.settle(&mut self.in_flight);
        slot.has_caller = false;
        slot.free(call, &mut self.first_free);
    }

    /// Makes `buffer` the outcome of a plain call, and returns it, for the reply to be put in.
    #[inline(always)]
    pub fn keep_reply(&mut self, call: CallId, buffer: Buffer) -> &mut Buffer {
        let slot = &mut self.slots[call as usize];
        debug_assert!(slot.is_plain && slot.is_waiting() && slot.listener.is_none());
        slot.settle(&mut self.in_flight);
        mem::forget(slot.outcome.replace(Ok(buffer))); // There was none.
        let Some(Ok(buffer)) = &mut slot.outcome else { unreachable!("it was just set") };
        buffer
    }

    /// Takes the server's answer, and gives its buffer back if nobody wants it.
    pub fn answer(&mut self, call: CallId, mut answer: Result<Buffer>) -> Result<Option<Buffer>> {
        let slot = self.slots.get_mut(call as usize).filter(|slot| slot.request == Request::Sent);
        let slot = slot.ok_or_else(not_made)?;
        slot.settle(&mut self.in_flight);
        if slot.method.shape != Shape::Unary {
            answer = slot.account(answer, &mut self.lost);
        }
        if slot.is_waiting() {
            slot.resolve(answer, &mut self.to_notify);
            return Ok(None);
        }
        if !slot.has_caller {
            slot.free(call, &mut self.first_free);
        }
        Ok(answer.ok())
    }

    #[inline]
    pub fn is_ready(&self, call: CallId) -> bool {
        self.slots[call as usize].outcome.is_some()
    }

    /// Takes the outcome, if the call has one. That ends the caller's use of the id.
    #[inline(always)]
    pub fn take(&mut self, call: CallId) -> Option<Result<Buffer>> {
        let slot = &mut self.slots[call as usize];
        slot.outcome.as_ref()?;
        slot.has_caller = false;
        if slot.request == Request::Settled {
            slot.free(call, &mut self.first_free);
        }
        slot.outcome.take()
    }

    pub fn method(&self, call: CallId) -> Result<&'static Method> {
        Ok(self.slots.get(call as usize).ok_or_else(not_made)?.method)
    }

    pub fn is_sent_one_way(&self, call: CallId) -> bool {
        let slot = &self.slots[call as usize];
        slot.method.shape == Shape::OneWay && matches!(slot.request, Request::Sent)
    }

    pub fn lift_deadline(&mut self, call: CallId) {
        self.slots[call as usize].deadline = Time::NEVER;
    }

    pub fn listener(&mut self, call: CallId) -> &mut Option<Listener> {
        let slot = &mut self.slots[call as usize];
        debug_assert!(slot.is_waiting());
        slot.is_plain = false;
        &mut slot.listener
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
        (slot.has_caller, slot.is_plain, slot.outcome) = (false, false, None);
        if slot.is_free() {
            slot.free(call, &mut self.first_free);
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
            let was_sent = matches!(slot.request, Request::Sent);
            let Some(error) = verdict(call, slot, was_sent) else { continue };
            if let Request::Waiting { place } = slot.request {
                self.waiting_for_window.remove(&place);
                slot.request = Request::Settled;
            }
            slot.resolve(Err(error), &mut self.to_notify);
        }
    }

    fn free_ids(&self) -> impl Iterator<Item = CallId> {
        let next = |call: &CallId| Some(self.slots.get(*call as usize)?.next_free);
        std::iter::successors(Some(self.first_free), next)
            .take_while(|call| (*call as usize) < self.slots.len())
    }

    /// Gives back the memory that a burst has left.
    pub fn trim(&mut self) {
        debug_assert_eq!(
            self.free_ids().count(),
            self.slots.iter().filter(|slot| slot.is_free()).count()
        );
        debug_assert_eq!(
            self.in_flight,
            self.slots.iter().fold(CallWindow::default(), CallSlot::add_to)
        );
        let len = self.slots.iter().rposition(|slot| !slot.is_free()).map_or(0, |last| last + 1);
        self.slots.truncate(len);
        self.first_free = len as CallId;
        for (call, slot) in (0..len as CallId).zip(&mut self.slots).rev() {
            if slot.is_free() {
                slot.free(call, &mut self.first_free);
            }
        }
        self.slots.shrink_to_fit();
        self.to_notify.shrink_to_fit();
    }
}

#[cold]
fn not_made() -> Error {
    offence("it answered a call that was not made")
}

impl CallSlot {
    /// Counts its request, which is sent, in the window.
    #[inline(always)]
    fn charge(&mut self, in_flight: &mut CallWindow, bytes: usize) {
        (self.request, self.bytes, *in_flight) = (Request::Sent, bytes, in_flight.plus(bytes));
    }

    /// Takes its request, which is answered, out of the window.
    #[inline(always)]
    fn settle(&mut self, in_flight: &mut CallWindow) {
        debug_assert!(self.request == Request::Sent);
        (self.request, self.is_plain) = (Request::Settled, false);
        *in_flight = in_flight.minus(self.bytes);
    }

    /// Puts the slot, whose id is `call`, at the head of the free list.
    #[inline(always)]
    fn free(&mut self, call: CallId, first_free: &mut CallId) {
        debug_assert!(self.is_free());
        self.next_free = mem::replace(first_free, call);
    }

    fn is_free(&self) -> bool {
        !self.has_caller && self.request == Request::Settled
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        self.has_caller && self.outcome.is_none()
    }

    /// A stream is aborted through its own id, and a one-way message that was sent stands.
    fn is_cancellable(&self) -> bool {
        self.method.shape == Shape::Unary && matches!(self.request, Request::Sent)
    }

    fn add_to(window: CallWindow, slot: &Self) -> CallWindow {
        if slot.request == Request::Sent { window.plus(slot.bytes) } else { window }
    }

    fn resolve(&mut self, outcome: Result<Buffer>, to_notify: &mut VecDeque<Listener>) {
        debug_assert!(self.is_waiting());
        (self.outcome, self.is_plain) = (Some(outcome), false);
        to_notify.extend(self.listener.take());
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
