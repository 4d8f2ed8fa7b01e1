//! Spends a budget of bytes where it lowers a cost most: on a matrix's rows, or on a model's matrices.

use std::{cmp::Reverse, collections::BinaryHeap};

/// One way to store something.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub bytes: u64,
    pub cost: f64,
}

/// Chooses an offer from each menu. All start at their first offer, which must be their smallest, even if that is over
/// the budget. Then the change that saves the most for each byte is made, until none fits.
pub fn allot(menus: &[impl AsRef<[Offer]>], budget: u64) -> Vec<usize> {
    let mut chosen = vec![0; menus.len()];
    let mut left = budget.saturating_sub(menus.iter().map(|menu| menu.as_ref()[0].bytes).sum());
    // Positive floats have the order of their bits. Ties go to the first menu.
    let best = |item: usize, from: usize, left: u64| {
        let menu = menus[item].as_ref();
        let step = |(to, offer): (usize, &Offer)| {
            let extra = offer.bytes.checked_sub(menu[from].bytes).filter(|&extra| extra <= left)?;
            let rate = (menu[from].cost - offer.cost) / (extra as f64).max(0.5);
            (rate > 0.0).then_some((rate.to_bits(), Reverse(item), to, extra))
        };
        menu.iter().enumerate().filter_map(step).max()
    };
    let mut steps: BinaryHeap<_> = (0..menus.len()).filter_map(|item| best(item, 0, left)).collect();
    while let Some((_, Reverse(item), to, extra)) = steps.pop() {
        if extra <= left {
            (chosen[item], left) = (to, left - extra);
        }
        steps.extend(best(item, chosen[item], left));
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_go_where_they_save_most_and_the_rest_is_used_up() {
        let menu =
            |offers: &[(u64, f64)]| offers.iter().map(|&(bytes, cost)| Offer { bytes, cost }).collect::<Vec<_>>();
        let menus = [menu(&[(1, 9.0), (2, 8.9), (5, 1.0)]), menu(&[(1, 3.0), (2, 2.0), (3, 2.0)])];
        let each = [0, 2, 3, 4, 6, 7, 99].map(|budget| allot(&menus, budget));
        assert_eq!(each, [[0, 0], [0, 0], [0, 1], [1, 1], [2, 0], [2, 1], [2, 1]]);
    }
}
