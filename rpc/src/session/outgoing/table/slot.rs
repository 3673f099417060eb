//! One call's slot in the table, and the part of the call window that the slots have in use.

use std::collections::VecDeque;
use std::mem;

use spinrpc_transport::engine::{Nanos, Time, append};

use crate::method::Shape;
use crate::runtime::{Buffer, Buffers};
use crate::session::outgoing::{Epoch, Listener, LostMessages};
use crate::wire::{CallId, CallWindow};
use crate::{Method, Result};

/// The part of the call window that is in use. Were its fields of one width, the compiler would move
/// them through a vector register, at twice the cost.
#[derive(Default)]
pub(super) struct WindowInUse {
    pub(super) calls: u32,
    pub(super) bytes: usize,
}

impl WindowInUse {
    #[inline]
    pub(super) fn get(&self) -> CallWindow {
        CallWindow { calls: self.calls as usize, bytes: self.bytes }
    }

    #[inline]
    pub(super) fn set(&mut self, window: CallWindow) {
        (self.calls, self.bytes) = (window.calls as u32, window.bytes);
    }
}

/// The state of one call. A slot is free once its request is settled and its caller has gone. The size is a
/// power of two, so one shift finds a slot, and the first four fields can be set by one store.
#[repr(C, align(128))]
pub(in crate::session::outgoing) struct CallSlot {
    pub(super) request: Request,
    /// Whether it is a unary call that was sent at once, whose caller wants the reply, and has no outcome and
    /// no listener. To clear this needlessly is harmless.
    pub(super) is_plain: bool,
    pub(super) has_caller: bool,
    /// Whether its caller is blocked on it. That is so for one call of a thread at most.
    pub(super) is_awaited: bool,
    /// The next free slot, while this one is free.
    pub(super) next_free: CallId,
    pub(super) method: &'static Method,
    /// The length of the request, once it is sent.
    pub(super) bytes: usize,
    /// The request's key in `waiting_for_window`, while it waits.
    pub(super) place: u64,
    /// A buffer for the reply, left by a request.
    pub(super) room: Option<Buffer>,
    /// The first outcome stands.
    pub(super) outcome: Option<Result<Buffer>>,
    pub(super) listener: Option<Listener>,
    pub deadline: Time,
    pub(super) timeout: Nanos,
    pub(super) epoch: Epoch,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Request {
    /// Answered, or never sent.
    Settled,
    Sent,
    Waiting,
}

/// A [plain](CallSlot::is_plain) call whose reply has come. Its request is settled when this is used.
pub(in crate::session::outgoing) struct PlainCall<'a> {
    pub(super) call: CallId,
    pub(super) slot: &'a mut CallSlot,
    pub(super) in_flight: &'a mut WindowInUse,
    pub(super) first_free: &'a mut CallId,
}

impl PlainCall<'_> {
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.slot.is_awaited
    }

    /// Ends the call, for a caller that reads the reply now.
    #[inline]
    pub fn finish(self) {
        self.slot.has_caller = false;
        self.slot.settle(self.in_flight);
        self.slot.free(self.call, self.first_free);
    }

    /// Makes a copy of `reply` the call's outcome.
    #[inline]
    pub fn keep_reply(self, buffers: &Buffers, reply: &[u8]) {
        self.slot.settle(self.in_flight);
        let buffer = self.slot.room.take().unwrap_or_else(|| buffers.take());
        mem::forget(self.slot.outcome.replace(Ok(buffer))); // There was none.
        let Some(Ok(buffer)) = &mut self.slot.outcome else { unreachable!("it was just set") };
        let bytes = &mut **buffer;
        bytes.clear();
        append(bytes, reply);
    }
}

impl CallSlot {
    /// Keeps the buffer of a small request that has been sent, unless the slot still has an earlier one.
    #[inline]
    pub fn keep_room(&mut self, buffers: &Buffers, request: Buffer) {
        match self.room {
            None => mem::forget(self.room.replace(request)),
            Some(_) => buffers.give(request),
        }
    }

    /// Takes its request, which is answered, out of the window.
    #[inline]
    pub(super) fn settle(&mut self, in_flight: &mut WindowInUse) {
        debug_assert!(self.request == Request::Sent);
        (self.request, self.is_plain) = (Request::Settled, false);
        in_flight.set(in_flight.get().minus(self.bytes));
    }

    /// Puts the slot, whose id is `call`, at the head of the free list.
    #[inline]
    pub(super) fn free(&mut self, call: CallId, first_free: &mut CallId) {
        debug_assert!(self.is_free());
        self.next_free = mem::replace(first_free, call);
    }

    pub(super) fn is_free(&self) -> bool {
        !self.has_caller && self.request == Request::Settled
    }

    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.has_caller && self.outcome.is_none()
    }

    /// A stream is aborted through its own id, and a one-way message that was sent stands.
    pub(super) fn is_cancellable(&self) -> bool {
        self.method.shape == Shape::Unary && matches!(self.request, Request::Sent)
    }

    pub(super) fn add_to(window: CallWindow, slot: &Self) -> CallWindow {
        if slot.request == Request::Sent { window.plus(slot.bytes) } else { window }
    }

    pub(super) fn resolve(&mut self, outcome: Result<Buffer>, to_notify: &mut VecDeque<Listener>) {
        debug_assert!(self.is_waiting());
        (self.outcome, self.is_plain) = (Some(outcome), false);
        if let Some(listener) = self.listener.take() {
            to_notify.push_back(listener);
        }
    }

    /// Keeps the failure of a one-way message, and gives it to the next flush.
    #[inline(never)]
    pub(super) fn account(
        &self,
        answer: Result<Buffer>,
        lost: &mut LostMessages,
    ) -> Result<Buffer> {
        match (self.method.shape, &answer) {
            (Shape::OneWay, Err(error)) => lost.record(self.epoch, self.method, error),
            (Shape::Flush, Ok(_)) if self.is_waiting() => lost.report(self.epoch)?,
            _ => {}
        }
        answer
    }
}
