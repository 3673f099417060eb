//! Reads of an export, over each kind of connection.

use std::ops::Range;

use super::call::read;
use crate::bulk::{list_of, range_at};
use crate::{Call, Connection, Export, Pool, SharedConnection, Writable};

macro_rules! reads {
    ($caller:ty, $note:literal) => {
        impl $caller {
            /// A call that fills `into` with an [`Export`]'s bytes from `offset` on. It sends no request, and runs no
            /// handler.
            ///
            #[doc = $note]
            /// Otherwise, and once it is revoked, the call fails with [`NotLent`](crate::ErrorKind::NotLent).
            pub fn read(&self, export: &Export, offset: usize, into: Writable) -> Call<(), Self> {
                read(self, export, range_at(offset, into.len(), export.len()), into)
            }

            /// As [`read`](Self::read), from a list of the export's ranges that are as long as `into` together.
            pub fn read_ranges(
                &self,
                export: &Export,
                ranges: impl IntoIterator<Item = Range<usize>>,
                into: Writable,
            ) -> Call<(), Self> {
                read(self, export, list_of(ranges, into.len(), export.len()), into)
            }
        }
    };
}

reads!(Connection, "The export must have come over this connection.");
reads!(SharedConnection, "The export must have come since the connection was last made.");
reads!(Pool, "The export must have come over a connection that a member still has.");
