//! A list of ranges, seen as one run of bytes.

use std::ops::Range;
use std::sync::Arc;

use crate::{Error, ErrorKind, Result};

/// Ranges in the order that they were given, with neighbours merged and empty ones left out.
#[derive(Clone, Debug)]
pub struct Extents(Arc<[Entry]>);

#[derive(Debug)]
struct Entry {
    range: Range<usize>,
    /// The length of this range and of all before it.
    total: usize,
}

impl Extents {
    /// The most ranges in one list, after merging.
    pub const MAX: usize = 1 << 18;

    /// A list of one range.
    pub fn of(range: Range<usize>) -> Self {
        Self::new([range]).expect("one range is within the limits")
    }

    /// Fails if there are too many ranges, or more bytes than can be counted.
    pub fn new(ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let too_long = || {
            let message = format!("a list has at most {} ranges that are apart", Self::MAX);
            Error::new(ErrorKind::TooLarge, message)
        };
        let (mut entries, mut total) = (Vec::<Entry>::new(), 0usize);
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            total = total.checked_add(range.len()).ok_or_else(too_long)?;
            match entries.last_mut() {
                Some(last) if last.range.end == range.start => {
                    (last.range.end, last.total) = (range.end, total);
                }
                _ => entries.push(Entry { range, total }),
            }
            if entries.len() > Self::MAX {
                return Err(too_long());
            }
        }
        Ok(Self(entries.into()))
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.0.last().map_or(0, |last| last.total)
    }

    /// Fails unless every range is within a loan of `len` bytes.
    pub fn check_within(&self, len: usize) -> Result<()> {
        self.iter().try_for_each(|range| Self::check_range(range.start, range.len(), len).map(drop))
    }

    /// The `len` bytes at `offset`, unless they reach outside a loan that has `whole`.
    pub fn check_range(offset: usize, len: usize, whole: usize) -> Result<Range<usize>> {
        if let Some(end) = offset.checked_add(len).filter(|end| *end <= whole) {
            return Ok(offset..end);
        }
        let message = format!("{len} bytes at {offset} are not within the {whole} that are lent");
        Err(Error::new(ErrorKind::OutOfRange, message))
    }

    /// The ranges.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.0.iter().map(|entry| entry.range.clone())
    }

    /// The ranges that hold `part` of the run of bytes, cut to it, each with its place in the list.
    pub fn within(&self, part: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let first = self.0.partition_point(|entry| entry.total <= part.start);
        (first..).zip(&self.0[first..]).map_while(move |(index, Entry { range, total })| {
            let before = total - range.len();
            let (from, to) = (part.start.max(before), part.end.min(*total));
            (from < to).then(|| (index, range.start + (from - before)..range.start + (to - before)))
        })
    }
}

/// The part of `whole` that is `part`, counted from its start.
pub(super) fn within(whole: &Range<usize>, part: Range<usize>) -> Result<Range<usize>> {
    if part.start <= part.end && part.end <= whole.len() {
        return Ok(whole.start + part.start..whole.start + part.end);
    }
    let message = format!("the range {part:?} is not within {} bytes", whole.len());
    Err(Error::new(ErrorKind::OutOfRange, message))
}
