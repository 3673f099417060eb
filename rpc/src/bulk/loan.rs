//! Loans as arguments. One is its number among its call's; what a peer needs to reach it travels
//! beside the arguments.

use std::fmt;
use std::ops::Range;
use std::sync::Mutex;

use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};
use spinrpc_transport::engine::{Extents, Guard, Loan, Rights, lock};

use crate::session::Borrowing;
use crate::{Error, ErrorKind, Result, codec};

/// Bytes that a handler may [`pull`](Self::pull), from [`Memory::readable`](crate::Memory::readable).
///
/// A loan is an argument or a client's stream item, alone or inside another type. The handler can use it, on its
/// worker, until its call ends. In a stream, the memory returns as soon as the handler has dropped all loans of
/// that item.
pub struct Readable(Handle);

/// Bytes that a handler may [`push`](Self::push) to, from [`Memory::writable`](crate::Memory::writable).
///
/// A loan is an argument or a client's stream item, alone or inside another type. The handler can use it, on its
/// worker, until its call ends. In a stream, the memory returns as soon as the handler has dropped all loans of
/// that item.
pub struct Writable(Handle);

struct Handle {
    len: usize,
    place: Mutex<Place>,
}

enum Place {
    /// In this process's memory.
    Own(Loan),
    /// In a client's. A stream's loans last while one of them has its hold.
    Peer { borrowing: u64, index: u16, hold: Option<Guard> },
    /// It has gone with a call, or came with none.
    Nowhere,
}

pub(crate) fn not_lent(why: &str) -> Error {
    Error::new(ErrorKind::NotLent, why)
}

fn out_of_range(message: String) -> Error {
    Error::new(ErrorKind::OutOfRange, message)
}

/// The `len` bytes at `offset` of a loan that has `whole`.
pub(crate) fn range_at(offset: usize, len: usize, whole: usize) -> Result<Extents> {
    Extents::check_range(offset, len, whole).map(Extents::of)
}

/// Some ranges of a loan that has `whole` bytes. They must have `len` together.
pub(crate) fn list_of(
    ranges: impl IntoIterator<Item = Range<usize>>,
    len: usize,
    whole: usize,
) -> Result<Extents> {
    let check = |range: Range<usize>| match range.end.checked_sub(range.start) {
        Some(len) => Extents::check_range(range.start, len, whole),
        None => Err(out_of_range(format!("the range {range:?} ends before it starts"))),
    };
    let list = Extents::new(ranges.into_iter().map(check).collect::<Result<Vec<_>>>()?)?;
    if list.size() != len {
        let message =
            format!("the ranges have {} bytes, and the other side has {len}", list.size());
        return Err(out_of_range(message));
    }
    Ok(list)
}

impl Handle {
    fn new(len: usize, place: Place) -> Self {
        Self { len, place: Mutex::new(place) }
    }

    fn take_own(&self) -> Result<Loan> {
        let mut place = lock(&self.place);
        let Place::Own(loan) = &*place else {
            return Err(not_lent(
                "only a loan of this process's own memory will do, and each only once",
            ));
        };
        let loan = loan.slice(0, self.len)?;
        *place = Place::Nowhere;
        Ok(loan)
    }

    fn lend<S: Serializer>(&self) -> Result<u16, S::Error> {
        codec::loans::add(|| self.take_own()).map_err(ser::Error::custom)
    }

    fn borrow(index: u16, rights: Rights) -> Self {
        if let Some(borrowing) = Borrowing::current()
            && let Some(len) = borrowing.len(index, rights)
        {
            let hold = borrowing.hold();
            return Self::new(len, Place::Peer { borrowing: borrowing.serial, index, hold });
        }
        Self::new(0, Place::Nowhere)
    }

    fn transfer(
        &self,
        ranges: Result<Extents>,
        local: Handle,
    ) -> impl Future<Output = Result<()>> + use<> {
        let remote = local.take_own().and_then(|local| match (&*lock(&self.place), ranges?) {
            (Place::Peer { borrowing, index, hold }, ranges) => Borrowing::find(*borrowing)
                .map(|_| Some((*borrowing, *index, hold.clone(), ranges, local))),
            (Place::Own(own), ranges) => copy(own, &ranges, &local).map(|()| None),
            (Place::Nowhere, _) => Err(not_lent("the loan is not part of a call that is running")),
        });
        async move {
            let Some((borrowing, index, _hold, ranges, local)) = remote? else { return Ok(()) };
            let transfer = Borrowing::find(borrowing)?.transfer(index, ranges, local)?;
            transfer.await
        }
    }
}

/// Copies between some ranges of `own` and all of `local`, for a handler that a test calls directly.
fn copy(own: &Loan, ranges: &Extents, local: &Loan) -> Result<()> {
    /// The most that is staged at once.
    const STEP_BYTES: usize = 1 << 20;
    let (mut bytes, mut done) = (Vec::new(), 0);
    for range in ranges.iter() {
        for start in range.clone().step_by(STEP_BYTES) {
            let len = STEP_BYTES.min(range.end - start);
            let (theirs, ours) = (own.slice(start, len)?, local.slice(done, len)?);
            let (from, to) =
                if own.rights() == Rights::Read { (theirs, ours) } else { (ours, theirs) };
            bytes.clear();
            from.append_to(&mut bytes).and_then(|()| to.fill(&bytes))?;
            done += len;
        }
    }
    Ok(())
}

impl Readable {
    /// Fills `into`, which is of this process's own memory, with the bytes from `offset` on. Either may be a list.
    ///
    /// It starts when it is first polled; join several to overlap them. If the future is dropped, `into` returns when the device has
    /// finished with it.
    pub fn pull(&self, offset: usize, into: Writable) -> impl Future<Output = Result<()>> + use<> {
        self.0.transfer(range_at(offset, into.len(), self.len()), into.0)
    }

    /// As [`pull`](Self::pull), from a list of this loan's ranges that are as long as `into` together.
    pub fn pull_ranges<I>(
        &self,
        ranges: I,
        into: Writable,
    ) -> impl Future<Output = Result<()>> + use<I>
    where
        I: IntoIterator<Item = Range<usize>>,
    {
        self.0.transfer(list_of(ranges, into.len(), self.len()), into.0)
    }
}

impl Writable {
    /// Writes all of `from`, which is of this process's own memory, at `offset`. Either may be a list.
    ///
    /// It starts when it is first polled; join several to overlap them. If the future is dropped, `from` returns when the device has
    /// finished with it.
    pub fn push(&self, offset: usize, from: Readable) -> impl Future<Output = Result<()>> + use<> {
        self.0.transfer(range_at(offset, from.len(), self.len()), from.0)
    }

    /// As [`push`](Self::push), to a list of this loan's ranges that are as long as `from` together. Where they
    /// overlap, either's bytes may end up there.
    pub fn push_ranges<I>(
        &self,
        ranges: I,
        from: Readable,
    ) -> impl Future<Output = Result<()>> + use<I>
    where
        I: IntoIterator<Item = Range<usize>>,
    {
        self.0.transfer(list_of(ranges, from.len(), self.len()), from.0)
    }

    pub(super) fn into_own(self) -> Result<Loan> {
        self.0.take_own()
    }
}

/// What the two have in common. `$field` tells them apart in a schema.
macro_rules! loan {
    ($loan:ident, $field:ident, $rights:expr) => {
        const _: () = {
            #[derive(Serialize, Deserialize)]
            struct Wire {
                $field: u16,
            }

            impl $loan {
                pub(super) fn own(loan: Loan) -> Self {
                    Self(Handle::new(loan.size(), Place::Own(loan)))
                }

                /// How many bytes are lent.
                pub fn len(&self) -> usize {
                    self.0.len
                }

                /// Whether that is none.
                pub fn is_empty(&self) -> bool {
                    self.len() == 0
                }

                /// Cuts it to its first `len` bytes, if it has more. The rest stays lent until it all returns.
                pub fn truncated(mut self, len: usize) -> Self {
                    self.0.len = self.0.len.min(len);
                    self
                }
            }

            impl Serialize for $loan {
                fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                    Wire { $field: self.0.lend::<S>()? }.serialize(serializer)
                }
            }

            impl<'de> Deserialize<'de> for $loan {
                fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                    Wire::deserialize(deserializer)
                        .map(|wire| Self(Handle::borrow(wire.$field, $rights)))
                }
            }

            impl fmt::Debug for $loan {
                fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                    write!(f, "{}({} bytes)", stringify!($loan), self.len())
                }
            }
        };
    };
}

loan!(Readable, readable, Rights::Read);
loan!(Writable, writable, Rights::Write);
