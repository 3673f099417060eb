//! A connection's unfinished calls: their ids, their deadlines and the call window.
//!
//! An id is in use while the caller wants its answer, and also while the server owes one. So a late
//! reply never meets another call.

mod slot;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use async_task::Task;
use spinrpc_transport::engine::{Nanos, Time};

pub(super) use self::slot::PlainCall;
use self::slot::{CallSlot, Request, WindowInUse};
use super::listener::Listener;
use super::lost::LostMessages;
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
    in_flight: WindowInUse,
    /// The limit on calls for [`Table::admits_at_once`]. To clear it needlessly is harmless.
    calls_at_once: u32,
    /// The requests that have not been sent, by their places.
    waiting_for_window: BTreeMap<u64, Unsent>,
    last_place: u64,
    lost: LostMessages,
    /// The listeners that have news. The session tells them once it has let go of the table.
    pub to_notify: VecDeque<Listener>,
    /// Whether requests wait for interceptors, so that none is admitted at once.
    pub is_intercepted: bool,
}

struct Unsent {
    call: CallId,
    request: Buffer,
    /// The task of the interceptors that it waits for. The requests behind it wait too.
    holder: Option<Task<()>>,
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
            place: 0,
            room: None,
            has_caller: false,
            is_plain: false,
            is_awaited: false,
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
        !self.has_unsent() && self.in_flight.get().has_room(self.limit, bytes)
    }

    /// As [`admits`](Self::admits), in fewer steps. It declines every request until it is
    /// [allowed](Self::allow_at_once), and again once a request has had to wait.
    #[inline]
    pub fn admits_at_once(&self, bytes: usize) -> bool {
        debug_assert!(self.calls_at_once == 0 || !self.has_unsent());
        self.in_flight.calls < self.calls_at_once
            && self.in_flight.bytes + bytes <= self.limit.bytes
    }

    pub fn allow_at_once(&mut self, is_open: bool) {
        let calls = if is_open && !self.has_unsent() && !self.is_intercepted {
            self.limit.calls
        } else {
            0
        };
        self.calls_at_once = calls.try_into().unwrap_or(u32::MAX);
    }

    /// Fills in the next call's slot, but for its deadline. Unless its request has been `sent`, with this
    /// many bytes, it must then be [queued](Table::queue).
    #[inline]
    pub fn begin(
        &mut self,
        method: &'static Method,
        timeout: Nanos,
        sent: Option<usize>,
    ) -> &mut CallSlot {
        let index = self.first_free as usize;
        let slot = if index < self.slots.len() {
            &mut self.slots[index]
        } else {
            Self::grow(&mut self.slots, method)
        };
        debug_assert!(slot.is_free() && slot.outcome.is_none() && slot.listener.is_none());
        self.first_free = slot.next_free;
        (slot.method, slot.timeout) = (method, timeout);
        if let Some(bytes) = sent {
            slot.bytes = bytes;
            self.in_flight.set(self.in_flight.get().plus(bytes));
        }
        slot.request = if sent.is_some() { Request::Sent } else { Request::Settled };
        (slot.is_plain, slot.has_caller, slot.is_awaited) = (sent.is_some(), true, false);
        if method.shape != Shape::Unary {
            slot.is_plain = false;
            slot.epoch = self.lost.epoch();
            if method.shape == Shape::Flush {
                self.lost.end_epoch();
            }
        }
        slot
    }

    /// Makes a request wait behind the others. A `holder` keeps it from being sent until that calls
    /// [`unhold`](Self::unhold), and is dropped if the call ends first.
    pub fn queue(&mut self, call: CallId, request: Buffer, holder: Option<Task<()>>) {
        self.last_place += 1;
        self.calls_at_once = 0;
        let slot = &mut self.slots[call as usize];
        (slot.request, slot.place) = (Request::Waiting, self.last_place);
        self.waiting_for_window.insert(self.last_place, Unsent { call, request, holder });
    }

    /// Lets a held request be sent once `complete` has changed it, or fails its call. It is for the holding task.
    pub fn unhold(&mut self, call: CallId, complete: impl FnOnce(&mut Buffer) -> Result<()>) {
        let Some(slot) = self.slots.get_mut(call as usize) else { return };
        let Some(unsent) = self.waiting_for_window.get_mut(&slot.place) else { return };
        let Some(task) = unsent.holder.take() else { return };
        task.detach();
        if let Err(error) = complete(&mut unsent.request) {
            self.waiting_for_window.remove(&slot.place);
            slot.request = Request::Settled;
            slot.resolve(Err(error.with_may_have_run(false)), &mut self.to_notify);
        }
    }

    #[inline]
    pub fn calls_in_flight(&self) -> usize {
        self.in_flight.get().calls
    }

    pub fn bytes_in_flight(&self) -> usize {
        self.in_flight.bytes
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
        let fits = self.in_flight.get().has_room(self.limit, first.get().request.len());
        let Unsent { call, request, .. } =
            (fits && first.get().holder.is_none()).then(|| first.remove())?;
        let slot = &mut self.slots[call as usize];
        (slot.request, slot.bytes) = (Request::Sent, request.len());
        self.in_flight.set(self.in_flight.get().plus(request.len()));
        if slot.method.shape == Shape::OneWay {
            self.to_notify.extend(slot.listener.take());
        }
        Some((call, request, slot.deadline.nanos_since(now_for(slot.deadline)).min(slot.timeout)))
    }

    #[inline]
    pub fn plain(&mut self, call: CallId) -> Option<PlainCall<'_>> {
        let slot = self.slots.get_mut(call as usize).filter(|slot| slot.is_plain)?;
        debug_assert!(slot.is_waiting() && slot.listener.is_none());
        Some(PlainCall {
            call,
            slot,
            in_flight: &mut self.in_flight,
            first_free: &mut self.first_free,
        })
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
    #[inline]
    pub fn take(&mut self, call: CallId, is_awaited: bool) -> Option<Result<Buffer>> {
        let slot = &mut self.slots[call as usize];
        if slot.outcome.is_none() {
            slot.is_awaited = is_awaited;
            return None;
        }
        slot.has_caller = false;
        if slot.request == Request::Settled {
            slot.free(call, &mut self.first_free);
        }
        slot.outcome.take()
    }

    pub fn method(&self, call: CallId) -> Result<&'static Method> {
        Ok(self.slots.get(call as usize).ok_or_else(not_made)?.method)
    }

    pub fn is_queued(&self, call: CallId) -> bool {
        self.slots[call as usize].request == Request::Waiting
    }

    pub fn is_sent_one_way(&self, call: CallId) -> bool {
        let slot = &self.slots[call as usize];
        slot.method.shape == Shape::OneWay && matches!(slot.request, Request::Sent)
    }

    /// Makes any reply to a call take the path on which it is checked.
    pub fn deny_plain_reply(&mut self, call: CallId) {
        self.slots[call as usize].is_plain = false;
    }

    pub fn lift_deadline(&mut self, call: CallId) {
        self.slots[call as usize].deadline = Time::NEVER;
    }

    pub fn move_deadlines(&mut self, from: Time, to: Time) {
        for slot in self.slots.iter_mut().filter(|slot| slot.deadline == from) {
            slot.deadline = to;
        }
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
        if slot.request == Request::Waiting {
            self.waiting_for_window.remove(&slot.place);
            slot.request = Request::Settled;
            if slot.method.shape == Shape::OneWay {
                let message = "the message was dropped while it waited for room in the call window";
                let error = Error::new(ErrorKind::Cancelled, message);
                self.lost.record(slot.epoch, slot.method, &error);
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
        let first = self.waiting_for_window.values().next();
        let is_held = first.is_some_and(|first| first.holder.is_some());
        let obstacle = if is_held { "an interceptor" } else { "room in the call window" };
        self.fail_where(|call, slot, was_sent| {
            if slot.deadline > now {
                next = next.min(slot.deadline);
                return None;
            }
            has_failed_any = true;
            if slot.is_cancellable() {
                cancel(call);
            }
            let waiting_for = if was_sent { "its reply" } else { obstacle };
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
            if slot.request == Request::Waiting {
                self.waiting_for_window.remove(&slot.place);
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
            self.in_flight.get(),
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
pub(super) fn not_made() -> Error {
    offence("it answered a call that was not made")
}
