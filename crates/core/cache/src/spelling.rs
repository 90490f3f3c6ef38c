//! The other names under which an origin may read a query argument or a cookie.

use std::borrow::Cow;

/// What PHP makes of a decoded name: `post.type`, ` post type` and `post_type[]` are all
/// `post_type`. It is borrowed only if it is the same.
pub fn php_name(name: &[u8]) -> Cow<'_, [u8]> {
    // A `+` may be a space that is still encoded.
    let is_changed = |byte: &u8| matches!(byte, b' ' | b'+' | b'.' | b'[');
    if !name.iter().any(|byte| is_changed(byte) || *byte == 0) {
        return name.into();
    }
    let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
    let name = &name[name.iter().take_while(|byte| b" +".contains(byte)).count()..];
    let index = name.iter().position(|&byte| byte == b'[').filter(|&at| name[at..].contains(&b']'));
    let name = &name[..index.unwrap_or(name.len())];
    name.iter().map(|byte| if is_changed(byte) { b'_' } else { *byte }).collect()
}
