//! How the `Err` of a `#[fallible]` method becomes its call's failure.

use std::error::Error as StdError;
use std::{io, iter};

use crate::Error;

/// What such a method may fail with, or what that dereferences to.
pub trait ToFailure {
    /// The error that the caller gets.
    fn to_failure_of_call(&self) -> Error;
}

impl ToFailure for str {
    fn to_failure_of_call(&self) -> Error {
        Error::application(0, self).with_may_have_run(true)
    }
}

impl<E: StdError + 'static> ToFailure for E {
    fn to_failure_of_call(&self) -> Error {
        of_chain(self)
    }
}

impl ToFailure for dyn StdError {
    fn to_failure_of_call(&self) -> Error {
        of_chain(self)
    }
}

impl ToFailure for dyn StdError + Send + Sync {
    fn to_failure_of_call(&self) -> Error {
        of_chain(self)
    }
}

/// Joins the messages of an error and its sources. The first of those that is an [`Error`] ends the chain,
/// and gives its kind, its code and its metadata.
#[cold]
fn of_chain(error: &(dyn StdError + 'static)) -> Error {
    let mut texts = Vec::new();
    for link in iter::successors(Some(error), |&link| link.source()) {
        // An `io::Error` shows what it wraps, and does not give that as its source.
        let wrapped = link
            .downcast_ref::<io::Error>()
            .and_then(|error| error.get_ref()?.downcast_ref::<Error>());
        let Some(ours) = link.downcast_ref::<Error>().or(wrapped) else {
            texts.push(link.to_string());
            continue;
        };
        let failure = if texts.is_empty() {
            ours.clone()
        } else {
            ours.clone().with_message(format!("{}: {}", texts.join(": "), ours.text_to_send()))
        };
        return failure.with_may_have_run(true);
    }
    texts.join(": ").to_failure_of_call()
}
