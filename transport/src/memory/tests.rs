use std::ops::Range;
use std::sync::Barrier;
use std::task::Poll;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

fn ranges(most: usize) -> impl Strategy<Value = Vec<Range<usize>>> {
    vec((0..40usize, 0..9usize).prop_map(|(start, len)| start..start + len), ..most)
}

proptest! {
    #[test]
    fn a_part_of_a_list_has_the_bytes_of_that_part(list in ranges(9), from in 0..70usize, len in 0..70usize) {
        let extents = Extents::new(list.clone()).unwrap();
        let found = extents.within(from..from + len).flat_map(|(_, range)| range);
        prop_assert!(found.eq(list.into_iter().flatten().skip(from).take(len)));
        let merged: Vec<_> = extents.iter().collect();
        prop_assert!(merged.windows(2).all(|pair| pair[0].end != pair[1].start));
    }

    #[test]
    fn the_ledger_bars_exactly_what_a_count_for_each_byte_would(
        steps in vec((ranges(4), any::<bool>(), any::<Option<usize>>()), ..200)
    ) {
        let (mut span, mut out) = (Span::allocate(48).unwrap(), Vec::<Loan>::new());
        for (list, is_write, returned) in steps {
            let is_barred = |byte: usize| {
                let has_it = |loan: &&Loan| loan.ranges().any(|range| range.contains(&byte));
                let is_twice = list.iter().filter(|range| range.contains(&byte)).count() > 1;
                let mut holders = out.iter().filter(has_it);
                (is_write && is_twice) || holders.any(|loan| is_write || loan.rights() == Rights::Write)
            };
            let expected = !list.iter().cloned().flatten().any(is_barred);
            let lent = if is_write { span.lend_mut(list) } else { span.lend(list) };
            prop_assert_eq!(lent.is_ok(), expected);
            out.extend(lent);
            if let Some(index) = returned.and_then(|index| index.checked_rem(out.len())) {
                out.swap_remove(index);
            }
        }
        out.clear();
        prop_assert!(span.get_mut(0..48).is_ok());
    }
}

#[test]
fn threads_that_fill_one_loan_take_turns() {
    const BYTES: usize = 1 << 20;
    let mut span = Span::allocate(BYTES).unwrap();
    for _ in 0..50 {
        let (loan, start) = (span.lend_mut(Some(0..BYTES)).unwrap(), Barrier::new(2));
        std::thread::scope(|scope| {
            for bytes in [vec![1; BYTES], vec![2; BYTES]] {
                let (loan, start) = (loan.clone(), &start);
                scope.spawn(move || {
                    start.wait();
                    loan.fill(&bytes).unwrap();
                });
            }
        });
        drop(loan);
        let bytes = span.get(0..BYTES).unwrap();
        assert!(bytes.iter().all(|byte| *byte == bytes[0]));
    }
}

#[test]
fn no_page_has_two_owners_while_threads_take_lend_and_drop_in_any_order() {
    let arena = Arena::new(Span::allocate(16 * 64).unwrap(), 64).unwrap();
    let churn = |mark: u8| {
        let mut loans = Vec::new();
        for round in 0..20_000 {
            loans.truncate(round % 2);
            let Poll::Ready(pages) = arena.poll_take(3, &mut PlaceInLine::default(), None) else {
                continue;
            };
            let mut pages = pages.unwrap();
            pages.iter_mut().for_each(|page| page.get_mut().unwrap().fill(mark));
            loans.insert(0, Page::lend(&pages).unwrap());
            drop(pages);
            for loan in &loans {
                let mut bytes = Vec::new();
                loan.append_to(&mut bytes).unwrap();
                assert_eq!(bytes, [mark; 3 * 64]);
            }
        }
    };
    std::thread::scope(|scope| (1..=4).for_each(|mark| drop(scope.spawn(move || churn(mark)))));
    assert_eq!(arena.free_pages(), 16);
}
