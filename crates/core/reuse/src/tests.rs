use std::alloc::System;
use std::hint::black_box;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Counts the bytes that each thread holds. It goes by the layouts that it is told, so a block that
/// comes back with another shows.
struct Counted;

thread_local!(static HELD: Cell<isize> = const { Cell::new(0) });

#[global_allocator]
static GLOBAL: Allocator<Counted> = Allocator(Counted);

// SAFETY: it is `System`.
unsafe impl GlobalAlloc for Counted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size().cast_signed());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size().cast_signed());
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn each_size_gets_the_smallest_class_that_holds_it() {
    for size in 1..=LARGEST {
        let class = class_of(size);
        assert!(layout_of(class).size() >= size, "{size}");
        assert!(class == 0 || layout_of(class - 1).size() < size, "{size}");
    }
    assert_eq!(layout_of(CLASSES - 1).size(), LARGEST);
}

#[test]
fn the_block_that_was_freed_last_is_used_next() {
    let block = |size| black_box(Vec::<u8>::with_capacity(size));
    during(|| {
        let (first, second) = (block(1000), block(1010));
        let (addresses, held) = ([second.as_ptr(), first.as_ptr()], HELD.get());
        drop((first, second));
        assert_eq!(HELD.get(), held);
        assert_eq!([block(1024), block(900)].map(|block| block.as_ptr()), addresses);
    });
}

#[test]
fn a_thread_keeps_under_4_mib_and_nothing_afterwards() {
    let before = HELD.get();
    let churn = || {
        let sizes = (0..CLASSES).flat_map(|class| [layout_of(class).size(); 2 * MAX_BLOCKS]);
        drop(black_box(sizes.map(Vec::<u8>::with_capacity).collect::<Vec<_>>()));
        HELD.get() - before
    };
    assert!((1 << 20..4 << 20).contains(&during(churn)));
    assert_eq!((HELD.get() - before, churn()), (0, 0));
}

#[test]
fn a_large_alignment_is_kept_and_zeroed_memory_is_zero() {
    #[repr(align(256))]
    struct Aligned(u8);
    during(|| {
        drop(black_box([(); 8].map(|()| vec![7_u8; 256])));
        for block in black_box([(); 8].map(|()| Box::new(Aligned(1)))) {
            assert_eq!((std::ptr::from_ref(&*block).addr() % 256, block.0), (0, 1));
        }
        assert_eq!(black_box(vec![0_u8; 256]), [0; 256]);
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn blocks_that_grow_and_shrink_keep_their_bytes(
        steps in prop::collection::vec((0..8_u8, prop_oneof![0..300_usize, 0..2 * LARGEST]), 100),
    ) {
        let before = HELD.get();
        during(|| {
            let mut blocks = [const { Vec::new() }; 8];
            for &(which, size) in &steps {
                let block = &mut blocks[usize::from(which)];
                block.resize(size, which + 1);
                block.shrink_to_fit();
                assert!(*block == vec![which + 1; size]);
            }
        });
        prop_assert_eq!(HELD.get(), before);
    }
}
