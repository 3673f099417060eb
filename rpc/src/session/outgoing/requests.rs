//! Sends requests and cancellations. A request that finds no room in the call window waits in the table.

use std::rc::Rc;

use spinrpc_transport::engine::{Lane, Nanos, rarely};

use super::{OutgoingHalf, Role, State};
use crate::method::READ;
use crate::runtime::{Buffer, Runtime};
use crate::session::When;
use crate::session::streams::{Limits, Pipe};
use crate::wire::{self, CallId, kind};
use crate::{ErrorKind, Method, Result};

impl OutgoingHalf {
    /// Sends a request that nothing holds up, or gives it back for [`start`](Self::start). The slot is
    /// filled in, and the clock is read, while the request travels. It also returns how many calls are then
    /// in flight.
    #[inline(always)]
    pub fn start_at_once(
        &self,
        runtime: &Runtime,
        method: &'static Method,
        mut request: Buffer,
        timeout: Nanos,
        when: When,
    ) -> Result<(CallId, usize), Buffer> {
        let state = &mut *self.state.borrow_mut();
        let (call, bytes) = (state.calls.next_id(), request.len());
        if !request.0.loans.is_empty() || !state.calls.admits_at_once(bytes) {
            return rarely(Err(request));
        }
        if state.timing.timeout != timeout {
            self.change_timeout(state, timeout);
        }
        wire::address_request(&mut request, call, state.timing.on_wire);
        if !self.io.send_small(&request, when) {
            return rarely(Err(request));
        }
        let slot = state.calls.begin(method, timeout, Some(bytes));
        slot.keep_room(&runtime.buffers, request);
        slot.deadline = match (when, state.timing.shared_deadline) {
            (When::Later, Some(shared)) => shared,
            (When::Later, None) => self.share_deadline(&mut state.timing),
            _ => self.set_deadline(runtime, timeout),
        };
        Ok((call, state.calls.calls_in_flight()))
    }

    /// Sends any request, or makes it wait for the call window.
    pub fn start(
        &self,
        method: &'static Method,
        mut request: Buffer,
        timeout: Nanos,
        when: When,
    ) -> Result<CallId> {
        let mut state = self.state.borrow_mut();
        let has_loans = !request.0.loans.is_empty();
        if std::ptr::eq(method, &READ) {
            return self.start_read(&mut state, request, timeout);
        } else if state.calls.is_intercepted && method.is_intercepted() {
            return self.start_intercepted(&mut state, method, request, timeout);
        } else if has_loans && state.max_request_bytes > 0 {
            self.reserve_for_loans(&mut request)?;
        }
        let (call, bytes) = (state.calls.next_id(), request.len());
        if bytes > state.max_request_bytes {
            let refusal = state.refusal(bytes);
            let counts_ranges = has_loans && refusal.kind() == ErrorKind::TooLarge;
            return Err(if counts_ranges {
                refusal.context("with the ranges of its loans")
            } else {
                refusal
            });
        }
        state.calls.allow_at_once(true);
        let is_admitted = state.calls.admits(bytes);
        let is_sent = !has_loans && is_admitted && self.send(call, &mut request, timeout, when);
        state.calls.begin(method, timeout, is_sent.then_some(bytes)).deadline =
            self.set_deadline(&self.io.runtime, timeout);
        if is_sent {
            self.io.runtime.buffers.give(request);
        } else {
            self.io.runtime.meters.window_waits.add((!is_admitted).into());
            state.calls.queue(call, request, None);
            self.release(state);
        }
        Ok(call)
    }

    /// Returns whether the connection took the request.
    pub(super) fn send(
        &self,
        call: CallId,
        request: &mut Vec<u8>,
        time_left: Nanos,
        when: When,
    ) -> bool {
        wire::address_request(request, call, time_left.into());
        self.io.send(self.lane(wire::request_lane(request)), request, when).is_some()
    }

    /// Both sides choose the same ids for their calls. This keeps a request out of the lane of a long reply.
    pub(super) fn lane(&self, lane: Lane) -> Lane {
        const OWN_CALL: Lane = 1 << 30;
        if self.role != Role::Client && lane < OWN_CALL { lane | OWN_CALL } else { lane }
    }

    /// On a connection that is ending, the requests wait to hear why. That also keeps their loans from
    /// being lent, which only an answer could end.
    pub(super) fn send_queued(&self, state: &mut State) {
        let runtime = &self.io.runtime;
        while state.calls.has_unsent()
            && self.io.with(|connection| connection.is_live())
            && let Some((call, mut request, time_left)) =
                state.calls.admit_next(|deadline| runtime.clock().now_for(deadline))
        {
            match self.lend(state, call, &mut request) {
                Ok(()) => {
                    self.send(call, &mut request, time_left, When::Later);
                    runtime.buffers.give(request);
                }
                Err(error) => {
                    drop(request);
                    self.settle(state, call, Err(error)).expect("it has just been charged")
                }
            }
        }
    }

    /// Makes the stream that `request` is to open. It takes items even before the server's answer.
    pub fn open_stream(
        &self,
        request: &mut [u8],
        timeout: Nanos,
        limits: Limits,
    ) -> Result<Rc<Pipe>> {
        let state = &mut *self.state.borrow_mut();
        state.check_open()?;
        loop {
            state.last_stream = state.last_stream.wrapping_add(1);
            let id = match self.role {
                Role::Client => state.last_stream,
                Role::ServingClient => state.last_stream & !wire::SERVERS_STREAM,
                Role::Server => state.last_stream | wire::SERVERS_STREAM,
            };
            if let Some(pipe) = self.streams.open(id, limits, 0) {
                wire::address_stream(request, id, limits.window_bytes);
                if limits.is_timed {
                    request[1] |= wire::TIMES_STREAM;
                    pipe.expire_after(timeout);
                }
                return Ok(pipe);
            }
        }
    }

    /// The frame goes in the call's lane, so it neither overtakes the request nor meets the id's next call.
    pub(super) fn cancel(&self, call: CallId) {
        if self.reads.borrow_mut().remove(&call).is_none() {
            self.io.send(self.lane(call), &wire::header(kind::CANCEL, call)[..], When::Later);
        }
    }
}
