//! The loans that end a request or an item, and the frames that move their bytes where the fabric cannot.
//!
//! Loans travel as plain entries, which every release reads, or where those cannot describe them, as a table.

use std::ops::Range;

use bytes::{Buf, BufMut};
use spinrpc_transport::engine::{Access, Extents, Lane, Loan, RemoteKey, Rights, Token};

use super::{HAS_LOANS, HEADER_BYTES, header, kind};
use crate::codec::loans::MAX_LOANS;

/// Names the loans of one frame. A unary call's have its id. All others are detached: their ids have the top
/// bit, and they last until the borrower releases them.
pub(crate) type LendingId = u32;

pub(crate) const DETACHED: LendingId = 1 << 31;

/// Names one of a connection's queue pairs. The client chooses it, and never uses it twice.
pub(crate) type RailId = u32;

/// The link that carries the connection's frames.
pub(crate) const PRIMARY: RailId = 0;

/// The most in one pull or push.
pub(crate) const MAX_PART_BYTES: usize = 128 << 10;

/// A plain entry: a length, rights and a ticket.
const ENTRY_BYTES: usize = 33;

/// What stands in place of the number of entries, after a table and its length.
const TABLE: u16 = 0x8000;

/// What a table takes by itself, and for each loan, range, route and key.
const TABLE_BYTES: usize = 4 + 2 + 4 + 2;
const LOAN_BYTES: usize = 8 + 1 + 4 + 1;
const RANGE_BYTES: usize = 16;
const ROUTE_BYTES: usize = 4 + 1 + 24 + 4;
const KEY_BYTES: usize = 4;

/// A loan, as its borrower knows it.
#[derive(Debug)]
pub(crate) struct Lent {
    pub len: usize,
    pub rights: Rights,
    /// Without any, its bytes move in messages. All have the same layout.
    pub routes: Vec<Route>,
}

/// The way to a loan over one rail.
#[derive(Debug)]
pub(crate) struct Route {
    pub rail: RailId,
    /// Whether the lender's device is on another NUMA node than the loan.
    pub is_far: bool,
    pub access: Access,
}

/// The lane of the frames about a lending, except those of [`moved_lane`].
pub(crate) fn lane(id: LendingId) -> Lane {
    if id & DETACHED == 0 { id } else { 3 << 30 | id & Lane::MAX >> 3 }
}

/// The lane of a lender's answers to pulls and pushes. They may still be queued when a unary call has ended, and in
/// the call's own lane they would hold up the next request that has its id.
pub(crate) fn moved_lane(id: LendingId) -> Lane {
    if id & DETACHED == 0 { 7 << 29 | id & Lane::MAX >> 4 } else { lane(id) }
}

pub(crate) fn entries_bytes(loans: &[Loan]) -> usize {
    loans.len() * ENTRY_BYTES + 2
}

/// The most that a table of these loans can take.
pub(crate) fn table_bytes(loans: &[Loan], routes: impl Fn(&Loan) -> usize) -> usize {
    let bytes = |loan| {
        let ranges = Loan::ranges(loan).count();
        LOAN_BYTES + ranges * RANGE_BYTES + routes(loan) * (ROUTE_BYTES + ranges * KEY_BYTES)
    };
    TABLE_BYTES + loans.iter().map(bytes).sum::<usize>()
}

fn put_ticket(frame: &mut Vec<u8>, key: RemoteKey) {
    key.0.into_iter().for_each(|word| frame.put_u64_le(word));
}

/// Ends a frame with plain entries. No loan may have a layout, or a route over another rail.
pub(crate) fn put_entries(frame: &mut Vec<u8>, loans: &[Lent]) {
    for Lent { len, rights, routes } in loans {
        frame.put_u64_le(*len as u64);
        frame.put_u8(*rights as u8);
        put_ticket(frame, routes.first().map(|route| route.access.key).unwrap_or_default());
    }
    frame.put_u16_le(loans.len() as u16);
    frame[1] |= HAS_LOANS;
}

/// Ends a frame with a table.
pub(crate) fn put_table(frame: &mut Vec<u8>, id: LendingId, loans: &[Lent]) {
    let start = frame.len();
    frame.put_u32_le(id);
    frame.put_u16_le(loans.len() as u16);
    for Lent { len, rights, routes } in loans {
        frame.put_u64_le(*len as u64);
        frame.put_u8(*rights as u8);
        match routes.first().and_then(|route| route.access.layout.as_ref()) {
            Some(layout) => put_ranges(frame, layout.iter()),
            None => frame.put_u32_le(0),
        }
        frame.put_u8(routes.len() as u8);
        for Route { rail, is_far, access } in routes {
            frame.put_u32_le(*rail);
            frame.put_u8((*is_far).into());
            put_ticket(frame, access.key);
            frame.put_u32_le(access.range_keys.len() as u32);
            access.range_keys.iter().for_each(|key| frame.put_u32_le(*key));
        }
    }
    frame.put_u32_le((frame.len() - start) as u32);
    frame.put_u16_le(TABLE);
    frame[1] |= HAS_LOANS;
}

pub(crate) fn put_ranges(frame: &mut Vec<u8>, ranges: impl ExactSizeIterator<Item = Range<usize>>) {
    frame.put_u32_le(ranges.len() as u32);
    for range in ranges {
        frame.put_u64_le(range.start as u64);
        frame.put_u64_le(range.end as u64);
    }
}

/// Takes a count off `bytes`, and then that many items of one length.
fn take_items<'a>(bytes: &mut &'a [u8], item_bytes: usize) -> Option<std::slice::Chunks<'a, u8>> {
    let count = bytes.try_get_u32_le().ok()? as usize;
    Some(bytes.split_off(..count.checked_mul(item_bytes)?)?.chunks(item_bytes))
}

pub(crate) fn take_ranges(bytes: &mut &[u8]) -> Option<Extents> {
    let range = |mut entry: &[u8]| entry.get_u64_le() as usize..entry.get_u64_le() as usize;
    Extents::new(take_items(bytes, RANGE_BYTES)?.map(range)).ok()
}

fn take_length_and_rights(bytes: &mut &[u8]) -> Option<(usize, Rights)> {
    let len = usize::try_from(bytes.try_get_u64_le().ok()?).ok()?;
    Some((len, *[Rights::Read, Rights::Write].get(usize::from(bytes.try_get_u8().ok()?))?))
}

fn take_ticket(bytes: &mut &[u8]) -> Option<RemoteKey> {
    let mut ticket = bytes.split_off(..24)?;
    Some(RemoteKey([(); 3].map(|()| ticket.get_u64_le())))
}

fn take_entry(mut entry: &[u8]) -> Option<Lent> {
    let ((len, rights), key) = (take_length_and_rights(&mut entry)?, take_ticket(&mut entry)?);
    let route = Route { rail: PRIMARY, is_far: false, access: Access { key, ..Access::default() } };
    let routes = if key == RemoteKey::default() { Vec::new() } else { vec![route] };
    Some(Lent { len, rights, routes })
}

fn take_tabled(bytes: &mut &[u8]) -> Option<Lent> {
    let (len, rights) = take_length_and_rights(bytes)?;
    let layout = Some(take_ranges(bytes)?).filter(|layout| layout.size() > 0);
    let (ranges, size) =
        layout.as_ref().map_or((0, len), |layout| (layout.iter().len(), layout.size()));
    let count = bytes.try_get_u8().ok().filter(|_| size == len)?;
    let take_route = |_| {
        let (rail, is_far) = (bytes.try_get_u32_le().ok()?, bytes.try_get_u8().ok()? != 0);
        let key = take_ticket(bytes)?;
        let range_keys: Vec<_> =
            take_items(bytes, KEY_BYTES)?.map(|mut key| key.get_u32_le()).collect();
        let is_whole = [0, ranges].contains(&range_keys.len());
        let access = Access { key, layout: layout.clone(), range_keys };
        is_whole.then_some(Route { rail, is_far, access })
    };
    Some(Lent { len, rights, routes: (0..count).map(take_route).collect::<Option<_>>()? })
}

/// Splits the loans off the end of a frame's body.
pub(crate) fn split(body: &[u8]) -> Option<(&[u8], &[u8])> {
    let (rest, &count) = body.split_last_chunk()?;
    let len = match u16::from_le_bytes(count) {
        count @ ..=MAX_LOANS => usize::from(count) * ENTRY_BYTES,
        TABLE => (u32::from_le_bytes(*rest.last_chunk()?) as usize).checked_add(4)?,
        _ => return None,
    };
    Some(body.split_at(rest.len().checked_sub(len)?))
}

/// Reads what [`split`] has taken off. Only a table has an id.
pub(crate) fn parse(trailer: &[u8]) -> Option<(Option<LendingId>, Vec<Lent>)> {
    let (mut bytes, &count) = trailer.split_last_chunk()?;
    if u16::from_le_bytes(count) != TABLE {
        return Some((None, bytes.chunks(ENTRY_BYTES).map(take_entry).collect::<Option<_>>()?));
    }
    let id = bytes.try_get_u32_le().ok()?;
    let count = bytes.try_get_u16_le().ok().filter(|count| *count <= MAX_LOANS)?;
    let loans = (0..count).map(|_| take_tabled(&mut bytes)).collect::<Option<_>>()?;
    (bytes.len() == 4).then_some((Some(id), loans))
}

/// The id of an item's loans, if it has any. It follows the header, so that a receiver which skips a long item
/// can release them.
pub(crate) fn id_of_item(start: &[u8]) -> Option<LendingId> {
    let is_lending = matches!(start, [kind::ITEM, flags, ..] if flags & HAS_LOANS != 0);
    start.get(HEADER_BYTES..).filter(|_| is_lending)?.try_get_u32_le().ok()
}

/// The encoded value of an item that has loans, and those.
pub(crate) fn split_item(frame: &[u8]) -> Option<(&[u8], Vec<Lent>)> {
    let (value, trailer) = split(frame.get(HEADER_BYTES + size_of::<LendingId>()..)?)?;
    Some((value, parse(trailer)?.1))
}

/// The part of a loan that a pull or a push is for.
#[derive(Debug)]
pub(crate) struct Part {
    pub lending: LendingId,
    pub token: Token,
    pub index: u16,
    pub offset: usize,
    pub len: usize,
}

impl Part {
    /// Starts the frame. A push's bytes are to follow.
    pub fn frame(&self, kind: u8) -> Vec<u8> {
        let mut frame = header(kind, self.lending).to_vec();
        frame.put_u32_le(self.token);
        frame.put_u16_le(self.index);
        frame.put_u64_le(self.offset as u64);
        frame.put_u32_le(self.len as u32);
        frame
    }

    /// Also returns the bytes that follow the part's fields.
    pub fn parse(lending: LendingId, mut body: &[u8]) -> Option<(Self, &[u8])> {
        let (token, index) = (body.try_get_u32_le().ok()?, body.try_get_u16_le().ok()?);
        let (offset, len) =
            (body.try_get_u64_le().ok()?.try_into().ok()?, body.try_get_u32_le().ok()? as usize);
        Some((Self { lending, token, index, offset, len }, body))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Hello, RailOffer, RailRequest};

    fn hex(bytes: &[u8]) -> String {
        bytes.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    #[test]
    fn a_table_keeps_its_bytes() {
        let layout = Extents::new([8..10, 1..2]).ok();
        let access = Access { key: RemoteKey([4, 5, 6]), layout, range_keys: vec![7, 8] };
        let lent = Lent {
            len: 3,
            rights: Rights::Write,
            routes: vec![Route { rail: 2, is_far: true, access }],
        };
        let (mut frame, described) = (vec![kind::ITEM, 0], format!("{lent:?}"));
        put_table(&mut frame, DETACHED | 9, &[lent]);
        let expected = "0a40 09000080 0100 0300000000000000 01 02000000 0800000000000000 0a00000000000000 \
                        0100000000000000 0200000000000000 01 02000000 01 0400000000000000 0500000000000000 \
                        0600000000000000 02000000 07000000 08000000 5d000000 0080";
        assert_eq!(hex(&frame), expected.replace(' ', ""));
        let (id, loans) = parse(split(&frame).unwrap().1).unwrap();
        assert_eq!((id, format!("{:?}", loans[0])), (Some(DETACHED | 9), described));
    }

    #[test]
    fn the_offer_and_the_hello_of_a_rail_keep_their_bytes() {
        let offer = RailOffer { secret: 5, sockets: vec![([10, 0, 1, 2], 7471).into()] };
        assert_eq!(hex(&offer.encode()), "050000000000000000000000000000000000ffff0a0001022f1d");
        let rail = Some(RailRequest { secret: 5, id: 3 });
        let hello =
            Hello { worker: Some(1), has_tables: true, wants_rails: false, rail, serves: None };
        assert_eq!(hex(&hello.encode()), "0100000005050000000000000003000000");
        let serves = Some(crate::wire::CallWindow { calls: 2, bytes: 3 });
        assert_eq!(
            hex(&Hello { rail: None, serves, ..hello }.encode()),
            "01000000090200000003000000"
        );
    }
}
