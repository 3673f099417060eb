//! Loans as arguments. One is its number among its call's; what a peer needs to reach it travels
//! beside the arguments.

use std::fmt;
use std::sync::Mutex;

use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};
use spinrpc_transport::engine::{Loan, Rights, lock};

use crate::session::Borrowing;
use crate::{Error, ErrorKind, Result, codec};

/// Bytes that a handler may [`pull`](Self::pull), from [`Memory::readable`](crate::Memory::readable).
///
/// It is an argument of a unary method, alone or inside any other. The handler can use it, on its
/// worker, until its call ends.
pub struct Readable(Handle);

/// Bytes that a handler may [`push`](Self::push) to, from [`Memory::writable`](crate::Memory::writable).
///
/// It is an argument of a unary method, alone or inside any other. The handler can use it, on its
/// worker, until its call ends.
pub struct Writable(Handle);

struct Handle {
    len: usize,
    place: Mutex<Place>,
}

enum Place {
    /// In this process's memory.
    Own(Loan),
    /// In a client's.
    Peer { borrowing: u64, index: u16 },
    /// It has gone with a call, or came with none.
    Nowhere,
}

pub(crate) fn not_lent(why: &str) -> Error {
    Error::new(ErrorKind::NotLent, why)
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
        let loan = loan.slice(0, loan.size())?;
        *place = Place::Nowhere;
        Ok(loan)
    }

    fn lend<S: Serializer>(&self) -> Result<u16, S::Error> {
        codec::loans::add(|| self.take_own()).map_err(ser::Error::custom)
    }

    fn borrow(index: u16, rights: Rights) -> Self {
        match Borrowing::current()
            .and_then(|borrowing| Some((borrowing.len(index, rights)?, borrowing.serial)))
        {
            Some((len, borrowing)) => Self::new(len, Place::Peer { borrowing, index }),
            None => Self::new(0, Place::Nowhere),
        }
    }

    fn transfer(&self, offset: usize, local: Handle) -> impl Future<Output = Result<()>> + use<> {
        let remote = local.take_own().and_then(|local| {
            if offset.checked_add(local.size()).is_none_or(|end| end > self.len) {
                let message = format!(
                    "{} bytes at {offset} are not within the loan of {}",
                    local.size(),
                    self.len
                );
                return Err(Error::new(ErrorKind::OutOfRange, message));
            }
            match &*lock(&self.place) {
                &Place::Peer { borrowing, index } => {
                    Ok(Some((Borrowing::find(borrowing)?, index, local)))
                }
                Place::Own(own) => {
                    own.slice(offset, local.size()).map(|own| copy(&own, &local)).map(|()| None)
                }
                Place::Nowhere => Err(not_lent("the loan is not part of a call that is running")),
            }
        });
        async move {
            let Some((borrowing, index, local)) = remote? else { return Ok(()) };
            borrowing.transfer(index, offset, local).await
        }
    }
}

/// For a handler that a test calls directly. One of the two is for reading.
fn copy(a: &Loan, b: &Loan) {
    match (a.bytes(), b.bytes()) {
        (Some(bytes), _) => b.fill(bytes),
        (_, Some(bytes)) => a.fill(bytes),
        (None, None) => unreachable!("one is for reading"),
    }
}

impl Readable {
    /// Fills `into`, which is of this process's own memory, with the bytes from `offset` on.
    ///
    /// It starts when it is first polled; join several to overlap them. If the future is dropped, `into` returns when the device has
    /// finished with it.
    pub fn pull(&self, offset: usize, into: Writable) -> impl Future<Output = Result<()>> + use<> {
        self.0.transfer(offset, into.0)
    }
}

impl Writable {
    /// Writes all of `from`, which is of this process's own memory, at `offset`.
    ///
    /// It starts when it is first polled; join several to overlap them. If the future is dropped, `from` returns when the device has
    /// finished with it.
    pub fn push(&self, offset: usize, from: Readable) -> impl Future<Output = Result<()>> + use<> {
        self.0.transfer(offset, from.0)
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
