//! The member through which `phoenix volume` reads and writes files. The fsserver takes calls only
//! from members that the manifest names, and the command is not one.

use channel::LocalStream;
use conclave::Member;
use manifest::Role;
use tokio::io::copy_bidirectional_with_sizes;

use crate::failure::Failure;

/// The name of the socket to the command.
pub(crate) const CALLS: &str = "calls";
const BUFFER: usize = 256 << 10;

pub(super) async fn run(member: Member) -> Result<(), Failure> {
    let command = member.setup().take(CALLS);
    member.ready();
    if let Some(command) = command {
        let mut command = LocalStream::new(command.into())?;
        let mut fsserver = member.connect(Role::Fsserver).await?;
        tokio::spawn(async move {
            copy_bidirectional_with_sizes(&mut command, &mut fsserver, BUFFER, BUFFER).await
        });
    }
    member.stopping().await;
    Ok(())
}
