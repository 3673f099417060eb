//! One-sided transfers on `tcp`: lent bytes go between their pages and the socket, with no copy between.
//!
//! They travel in records of their own, which need no credits, since the memory for them is lent already.
//! The borrower sends a READ or a WRITE with a key and a list of the loan's ranges. The lender's link checks
//! those, and answers each record in turn. Packets go ahead of any record that has not begun.

use std::collections::{BTreeMap, VecDeque};
use std::iter::once;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, mem};

use bytes::{Buf, BufMut};

use crate::fabric::one_sided::{iovec, total_bytes};
use crate::fabric::{Progress, Remote, Token};
use crate::memory::{Loan, Rights, Span};
use crate::{Error, Result};

/// What stands in place of a packet's length, before the kind of a record.
pub(super) const ESCAPE: [u8; 2] = [0, 0];
const READ: u8 = 1;
const WRITE: u8 = 2;
const ANSWER: u8 = 3;

/// The most ranges in a record, and the length of each one's entry.
const MAX_RANGES: usize = 64;
const RANGE_BYTES: usize = 12;

/// The most bytes in a record. A packet may have to wait for that much.
const MAX_RECORD_BYTES: usize = 512 << 10;

/// The most records, and the most of their bytes, that may be unanswered.
const MAX_UNANSWERED: usize = 64;
const MAX_UNANSWERED_BYTES: usize = 4 << 20;

/// The most buffers in one system call: `IOV_MAX`, less one for what is not lent.
const MAX_IOVECS: usize = 1023;

/// How much is read beyond a record's bytes: the next one's head, but not its bytes, which would have to be
/// copied.
const LOOK_AHEAD_BYTES: usize = 12 + RANGE_BYTES;

/// The lent bytes of a record that have yet to move.
#[derive(Default)]
struct Body(VecDeque<Loan>);

impl Body {
    fn iovecs(&self) -> impl Iterator<Item = libc::iovec> {
        self.0.iter().flat_map(Loan::iovecs).take(MAX_IOVECS)
    }

    /// Takes off up to `len` bytes, in the pieces that it has them in.
    fn advance(&mut self, mut len: usize, mut each: impl FnMut(&Loan) -> Result<()>) -> Result<()> {
        while len > 0
            && let Some(first) = self.0.pop_front()
        {
            let taken = first.size().min(len);
            if taken < first.size() {
                self.0.push_front(first.slice(taken, first.size() - taken)?);
            }
            each(&first.slice(0, taken)?)?;
            len -= taken;
        }
        Ok(())
    }

    /// Puts bytes of its own in place of the lent ones, and returns those.
    fn detach(&mut self) -> Self {
        let (mut bytes, len) = (Vec::new(), self.0.iter().map(Loan::size).sum());
        let own = match self.0.front().map(Loan::rights) {
            None => return Self::default(),
            Some(Rights::Write) => Span::from_owner(vec![0; len]).lend_mut(once(0..len)),
            Some(Rights::Read) => {
                let copied = self.0.iter().try_for_each(|part| part.append_to(&mut bytes));
                copied.and_then(|()| Span::from_owner(bytes).lend(once(0..len)))
            }
        };
        own.map(|own| mem::replace(self, Self([own].into()))).unwrap_or_default()
    }
}

/// What a record is sent for.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Transfer(Token),
    /// The peer's READ or WRITE of the loan with this key.
    Answer(usize),
}

/// A record to send.
struct Record {
    head: Vec<u8>,
    body: Body,
    cause: Cause,
}

/// What the two halves of a link share.
#[derive(Default)]
pub(super) struct Transfers {
    /// By key. No key is used twice.
    leases: BTreeMap<usize, Loan>,
    last_key: usize,
    outgoing: VecDeque<Record>,
    /// Whether part of the first of those has been sent.
    is_mid_record: bool,
    queued_answers: usize,
    /// Our records that have no answer yet, oldest first. A READ has the loan that its answer lands in.
    unanswered: VecDeque<(Token, usize, Body)>,
    /// Where the next bytes from the socket go. They answer our transfer, or are to be answered.
    landing: Option<(Body, Cause)>,
    /// The transfers that have ended, and that the sending half has yet to report.
    pub finished: VecDeque<Token>,
}

fn not_lent() -> Error {
    Error::protocol("it reached for memory that was not lent to it")
}

impl Transfers {
    pub fn lend(&mut self, loan: &Loan) -> usize {
        self.last_key += 1;
        self.leases.insert(self.last_key, loan.clone());
        self.last_key
    }

    /// Ends a lease, and returns all that still held its loan.
    pub fn revoke(&mut self, key: usize) -> impl Sized + use<> {
        (self.leases.remove(&key), self.detach(Cause::Answer(key)))
    }

    /// Lets a transfer go on without its loan, and returns that.
    pub fn forsake(&mut self, token: Token) -> impl Sized + use<> {
        let unanswered = self.unanswered.iter_mut().find(|(other, ..)| *other == token);
        (unanswered.map(|(_, _, target)| target.detach()), self.detach(Cause::Transfer(token)))
    }

    /// Takes the lent bytes out of the records for `cause`, which a peer that does not read would hold for ever.
    fn detach(&mut self, cause: Cause) -> Vec<Body> {
        let outgoing = self.outgoing.iter_mut().map(|record| (&mut record.body, record.cause));
        let all = outgoing.chain(self.landing.as_mut().map(|(body, cause)| (body, *cause)));
        all.filter(|(_, other)| *other == cause).map(|(body, _)| body.detach()).collect()
    }

    /// Queues a record for the start of `local`.
    pub fn start(&mut self, local: &Loan, remote: Remote<'_>, token: Token) -> Result<Progress> {
        let unanswered_bytes: usize = self.unanswered.iter().map(|(_, len, _)| len).sum();
        if self.unanswered.len() == MAX_UNANSWERED || unanswered_bytes >= MAX_UNANSWERED_BYTES {
            return Ok(Progress::Full);
        }
        let is_read = local.rights() == Rights::Write;
        let ranges: Vec<_> =
            remote.next_ranges(local.size().min(MAX_RECORD_BYTES)).take(MAX_RANGES).collect();
        let mut head =
            [&ESCAPE[..], &[if is_read { READ } else { WRITE }, ranges.len() as u8]].concat();
        head.put_u64_le(remote.access.key.0[0]);
        for range in &ranges {
            head.put_u64_le(range.start as u64);
            head.put_u32_le(range.len() as u32);
        }
        let local = local.slice(0, ranges.iter().map(|range| range.len()).sum())?;
        let len = local.size();
        let (lent, empty) = (Body([local].into()), Body::default());
        let (target, body) = if is_read { (lent, empty) } else { (empty, lent) };
        self.outgoing.push_back(Record { head, body, cause: Cause::Transfer(token) });
        self.unanswered.push_back((token, len, target));
        Ok(Progress::Started(len))
    }

    pub fn has_outgoing(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub fn is_mid_record(&self) -> bool {
        self.is_mid_record
    }

    /// Sends what the socket takes of the first record, and returns whether that was all of it.
    pub fn send_record(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        let Some(Record { head, body, cause }) = self.outgoing.front_mut() else {
            return Ok(false);
        };
        while !head.is_empty() || !body.0.is_empty() {
            let mut iovecs: Vec<_> = [iovec(&head[..])].into_iter().chain(body.iovecs()).collect();
            // SAFETY: all zeros is a valid header. The kernel only reads the buffers, which are ours or lent.
            let sent = unsafe {
                let mut message = mem::zeroed::<libc::msghdr>();
                (message.msg_iov, message.msg_iovlen) = (iovecs.as_mut_ptr(), iovecs.len() as _);
                libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
            };
            let sent = match usize::try_from(sent).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                sent => sent?,
            };
            let of_head = head.drain(..sent.min(head.len())).count();
            self.is_mid_record = true;
            body.advance(sent - of_head, |_| Ok(())).map_err(io::Error::other)?;
            if sent < total_bytes(&iovecs) {
                return Ok(false);
            }
        }
        self.queued_answers -= usize::from(matches!(cause, Cause::Answer(_)));
        self.outgoing.pop_front();
        self.is_mid_record = false;
        Ok(true)
    }

    pub fn is_landing(&self) -> bool {
        self.landing.is_some()
    }

    /// Takes the head of a record from the start of `bytes`, which follow an [`ESCAPE`]. It returns the rest, or
    /// `None` if the head is not whole. The record's bytes must then [land](Self::land).
    pub fn take_head<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<&'a [u8]>> {
        let (kind, count, rest) = match *bytes {
            [ANSWER, ref rest @ ..] => return self.take_answer().map(|()| Some(rest)),
            [] | [READ | WRITE] => return Ok(None),
            [kind @ (READ | WRITE), count, ref rest @ ..] => (kind, usize::from(count), rest),
            _ => return Err(Error::protocol("a packet is shorter than its header")),
        };
        let Some((mut fields, rest)) = rest.split_at_checked(8 + count * RANGE_BYTES) else {
            return Ok(None);
        };
        let rights = if kind == READ { Rights::Read } else { Rights::Write };
        let key = usize::try_from(fields.get_u64_le()).map_err(|_| not_lent())?;
        let loan =
            self.leases.get(&key).filter(|loan| loan.rights() == rights).ok_or_else(not_lent)?;
        let slice = |mut entry: &[u8]| {
            let (offset, len) = (entry.get_u64_le().try_into().ok()?, entry.get_u32_le() as usize);
            loan.slice(offset, len).ok().filter(|_| len > 0)
        };
        let body = Body(
            fields.chunks(RANGE_BYTES).map(slice).collect::<Option<_>>().ok_or_else(not_lent)?,
        );
        let len: u64 = body.0.iter().map(|part| part.size() as u64).sum();
        // The peer counts an answer as soon as its head has come, so one that is half sent is over the limit.
        if len > MAX_RECORD_BYTES as u64 || self.queued_answers > MAX_UNANSWERED {
            return Err(Error::protocol("it asked for more lent bytes at once than it may"));
        }
        if kind == READ {
            self.answer(key, body);
        } else {
            self.landing = Some((body, Cause::Answer(key)));
        }
        Ok(Some(rest))
    }

    fn take_answer(&mut self) -> Result<()> {
        let is_sent = self.unanswered.len() > self.outgoing.len() - self.queued_answers;
        let oldest = if is_sent { self.unanswered.pop_front() } else { None };
        let (token, _, target) =
            oldest.ok_or_else(|| Error::protocol("it moved bytes that were not asked for"))?;
        self.landing = Some((target, Cause::Transfer(token)));
        Ok(())
    }

    fn answer(&mut self, key: usize, body: Body) {
        self.queued_answers += 1;
        let head = [&ESCAPE[..], &[ANSWER]].concat();
        self.outgoing.push_back(Record { head, body, cause: Cause::Answer(key) });
    }

    /// Copies what has been read ahead of the bytes that are landing, and ends their record if it is whole.
    pub fn land(&mut self, bytes: &mut &[u8]) -> Result<()> {
        let Some((body, _)) = &mut self.landing else { return Ok(()) };
        body.advance(bytes.len(), |part| {
            part.fill(bytes.split_off(..part.size()).expect("it was cut to fit"))
        })?;
        match self.landing.take_if(|(body, _)| body.0.is_empty()) {
            Some((_, Cause::Transfer(token))) => self.finished.push_back(token),
            Some((_, Cause::Answer(key))) => self.answer(key, Body::default()),
            None => {}
        }
        Ok(())
    }

    /// Reads from the socket into the bytes that are landing, and a little further into `spare`. Returns how much
    /// went there, and whether the socket may have more. It returns `None` at the end of the stream.
    pub fn receive(
        &mut self,
        socket: BorrowedFd<'_>,
        spare: &mut [u8],
    ) -> io::Result<Option<(usize, bool)>> {
        let (body, _) = self.landing.as_mut().expect("the caller saw bytes landing");
        let mut iovecs: Vec<_> = body.iovecs().collect();
        let lent_bytes = total_bytes(&iovecs);
        if lent_bytes == body.0.iter().map(Loan::size).sum() {
            iovecs.push(iovec(&raw mut spare[..LOOK_AHEAD_BYTES]));
        }
        let copying = body.0[0].lock();
        // SAFETY: the buffers are parts of one loan for writing, whose lock is held, and `spare`.
        let count = unsafe { libc::readv(socket.as_raw_fd(), iovecs.as_ptr(), iovecs.len() as _) };
        let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        drop(copying);
        body.advance(count, |_| Ok(())).map_err(io::Error::other)?;
        Ok((count > 0).then(|| (count.saturating_sub(lent_bytes), count == total_bytes(&iovecs))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::{Access, RemoteKey};
    use crate::memory::Extents;

    #[test]
    fn a_borrower_may_start_a_record_as_soon_as_an_answer_has_begun() {
        let (mut lender, mut borrower) = (Transfers::default(), Transfers::default());
        let key = lender.lend(&Span::from_owner([7; 9]).lend(once(0..9)).unwrap());
        let access = Access { key: RemoteKey([key as u64, 0, 0]), ..Access::default() };
        let (target, ranges) =
            (Span::from_owner([0; 9]).lend_mut(once(0..9)).unwrap(), Extents::of(0..9));
        let next_head = |borrower: &mut Transfers| {
            borrower
                .start(&target, Remote { access: &access, ranges: &ranges, skipped: 0 }, 0)
                .unwrap();
            borrower.outgoing.pop_front().map(|record| record.head[ESCAPE.len()..].to_vec())
        };
        while let Some(head) = next_head(&mut borrower) {
            lender.take_head(&head).unwrap();
        }
        assert_eq!(lender.queued_answers, MAX_UNANSWERED);

        // The lender's socket has taken only the head of its first answer.
        borrower.take_head(&[ANSWER]).unwrap();
        let head = next_head(&mut borrower).unwrap();
        lender.take_head(&head).unwrap();
        assert!(
            lender.take_head(&head).unwrap_err().to_string().contains("more lent bytes at once")
        );
    }
}
