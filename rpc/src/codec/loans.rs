//! The loans in the arguments that are being encoded. serde cannot pass a value its call, so a
//! thread-local does.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

use spinrpc_transport::engine::Loan;

use crate::{Error, ErrorKind, Result};

/// The most loans in one call.
pub(crate) const MAX_LOANS: u16 = 1024;

/// What becomes of a loan that is serialized.
#[derive(Clone, Copy)]
enum Numbering {
    Refused,
    /// It joins the call, which has this many so far.
    Lending(u16),
    /// Its value is only being looked at. This many loans have been.
    Counting(u16),
    /// Its value is being written again, and it had this number the first time.
    Repeating(u16),
}

thread_local! {
    static NUMBERING: Cell<Numbering> = const { Cell::new(Numbering::Refused) };
    /// It holds no memory between calls. So it needs no destructor, and works in those of other
    /// thread-locals.
    static LOANS: RefCell<ManuallyDrop<Vec<Loan>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// Puts the outer numbering back, also after a panic, which would otherwise strand the loans.
struct Scope<'a> {
    outer: Numbering,
    loans: Option<&'a mut Vec<Loan>>,
}

impl Drop for Scope<'_> {
    #[inline]
    fn drop(&mut self) {
        if let (Numbering::Lending(count @ 1..), Some(loans)) =
            (NUMBERING.replace(self.outer), &mut self.loans)
        {
            take(loans, count);
        }
    }
}

#[cold]
fn take(into: &mut Vec<Loan>, count: u16) {
    LOANS.with_borrow_mut(|loans| {
        let first = loans.len() - usize::from(count);
        into.extend(loans.drain(first..));
        loans.shrink_to_fit();
    });
}

/// Runs `encode`, and adds to `loans` those that it came across.
#[inline]
pub(crate) fn collect<T>(loans: &mut Vec<Loan>, encode: impl FnOnce() -> T) -> T {
    let _scope = Scope { outer: NUMBERING.replace(Numbering::Lending(0)), loans: Some(loans) };
    encode()
}

/// Runs `serialize` without lending anything, and also returns how many loans it came across.
pub(super) fn count<T>(serialize: impl FnOnce() -> T) -> (T, u16) {
    let _scope = Scope { outer: NUMBERING.replace(Numbering::Counting(0)), loans: None };
    let output = serialize();
    (output, if let Numbering::Counting(count) = NUMBERING.get() { count } else { 0 })
}

/// Runs `encode` on the value that has lent the last `count` loans, which keep their numbers.
pub(super) fn repeat<T>(count: u16, encode: impl FnOnce() -> T) -> T {
    let lent = if let Numbering::Lending(lent) = NUMBERING.get() { lent } else { count };
    let numbering = Numbering::Repeating(lent.saturating_sub(count));
    let _scope = Scope { outer: NUMBERING.replace(numbering), loans: None };
    encode()
}

/// Adds a loan to the call that is being encoded, and returns its number.
pub(crate) fn add(loan: impl FnOnce() -> Result<Loan>) -> Result<u16> {
    let (number, next) = match NUMBERING.get() {
        Numbering::Refused => {
            let message = "memory can be lent only in the arguments of a unary call";
            return Err(Error::new(ErrorKind::NotLent, message));
        }
        Numbering::Lending(MAX_LOANS) => {
            let message = format!("a call has at most {MAX_LOANS} loans");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Numbering::Lending(number) => {
            let loan = loan()?;
            LOANS.with_borrow_mut(|loans| loans.push(loan));
            (number, Numbering::Lending(number + 1))
        }
        Numbering::Counting(count) => (0, Numbering::Counting(count.saturating_add(1))),
        Numbering::Repeating(number) => (number, Numbering::Repeating(number.saturating_add(1))),
    };
    NUMBERING.set(next);
    Ok(number)
}
